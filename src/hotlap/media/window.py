"""A window that shows an episode at the game's own pace."""

import os
import sys

from PIL import Image

from hotlap.core.errors import UsageError
from hotlap.media.screen import Closed, Screen, enlarged_size

_INSTEAD = "Write a video instead: --video FILE.mp4"


class Window(Screen):
    def __init__(self, show_observation: bool) -> None:
        super().__init__(show_observation)
        # With no display, SDL would silently draw off screen.
        displays = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
        if sys.platform == "linux" and not any(map(os.environ.get, displays)):
            raise UsageError(f"There is no display for a window. {_INSTEAD}")
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        import pygame

        self._pygame, self._clock = pygame, pygame.time.Clock()
        try:
            pygame.display.init()
        except pygame.error as error:
            raise UsageError(f"A window cannot be opened: {error}. {_INSTEAD}") from None
        if pygame.display.get_driver() == "offscreen" and "SDL_VIDEODRIVER" not in os.environ:
            pygame.display.quit()
            raise UsageError(f"The display cannot be reached. {_INSTEAD}")

    def _show(self, picture: Image.Image, rate: float) -> None:
        pygame = self._pygame
        pygame.display.init()  # Closing an environment that uses pygame shuts the display down.
        if (surface := pygame.display.get_surface()) is None:
            surface = pygame.display.set_mode(enlarged_size(picture), pygame.RESIZABLE)
            pygame.display.set_caption("Hotlap")
        for event in pygame.event.get():
            if event.type == pygame.QUIT or getattr(event, "key", None) == pygame.K_ESCAPE:
                raise Closed
        image = pygame.image.frombytes(picture.tobytes(), picture.size, "RGB")
        surface.blit(pygame.transform.scale(image, surface.get_size()), (0, 0))
        pygame.display.flip()
        self._clock.tick(rate)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._pygame.display.quit()
