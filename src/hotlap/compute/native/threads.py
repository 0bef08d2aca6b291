"""The threads that share a program's large kernels.

Such a kernel is a list of tasks, which follow from its shapes alone and write places of their own.
So a result is the same to the bit, whoever does which task and however many threads there are.

The calling thread runs the program. At a large kernel it gives each thread an equal range of tasks,
so a core mostly keeps the same samples from one kernel to the next. A thread that has finished its
range steals from the others, so a descheduled thread delays little. Helper threads spin between
kernels, so that none has to be woken, and sleep between calls.
"""

import ctypes
import operator
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from hotlap.core import machine

_LINE = 16
"""Words between two counters, which must not share a cache line."""

# The pool's words are in lines. Line 0: whether a call is under way, and the number of threads.
# Line 1: the kernel, and its arguments. Line 2: the tasks done. From line 3, each thread's run: its
# next task, and 32 bits higher its end.
_START = f"""start:
%threads.at = getelementptr i64, ptr %pool, i64 1
%threads = load i64, ptr %threads.at
%kernel.at = getelementptr i64, ptr %pool, i64 {_LINE}
%arguments.at = getelementptr i64, ptr %pool, i64 {_LINE + 1}
%done.at = getelementptr i64, ptr %pool, i64 {2 * _LINE}"""

FUNCTIONS = f"""
declare i32 @hotlap_yield()

define internal void @work(ptr %pool, i64 %member) nounwind {{
{_START}
br label %visit
visit:
%visited = phi i64 [0, %start], [%visited.next, %leave]
%further = add i64 %member, %visited
%owner = urem i64 %further, %threads
%run.at = getelementptr [{_LINE} x i64], ptr %pool, i64 %owner, i64 {3 * _LINE}
br label %look
look:
%seen = load atomic i64, ptr %run.at monotonic, align 8
%seen.next = and i64 %seen, 4294967295
%seen.end = lshr i64 %seen, 32
%left = sub i64 %seen.end, %seen.next
%any = icmp sgt i64 %left, 0
br i1 %any, label %claim, label %leave
claim:
%quarter = lshr i64 %left, 2
%wanted = add i64 %quarter, 1
%run = atomicrmw add ptr %run.at, i64 %wanted acquire
%first = and i64 %run, 4294967295
%end = lshr i64 %run, 32
%there = sub i64 %end, %first
%taken = call i64 @llvm.smin(i64 %there, i64 %wanted)
%got = icmp sgt i64 %taken, 0
br i1 %got, label %begin, label %leave
begin:
; The kernel is read only now: it cannot change while one of its tasks is not done.
%kernel = load ptr, ptr %kernel.at
%arguments = load ptr, ptr %arguments.at
%last = add i64 %first, %taken
br label %do
do:
%task = phi i64 [%first, %begin], [%task.next, %do]
call void %kernel(ptr %arguments, i64 %task)
%task.next = add i64 %task, 1
%more = icmp ne i64 %task.next, %last
br i1 %more, label %do, label %report
report:
atomicrmw add ptr %done.at, i64 %taken release
br label %look
leave:
%visited.next = add i64 %visited, 1
%others = icmp ne i64 %visited.next, %threads
br i1 %others, label %visit, label %finish
finish:
ret void
}}

define internal void @share(ptr %pool, ptr %kernel, ptr %arguments, i64 %tasks) nounwind {{
{_START}
store ptr %kernel, ptr %kernel.at
store ptr %arguments, ptr %arguments.at
store atomic i64 0, ptr %done.at monotonic, align 8
br label %deal
deal:
%owner = phi i64 [0, %start], [%dealt, %deal]
%first = phi i64 [0, %start], [%end, %deal]
%dealt = add i64 %owner, 1
%scaled = mul i64 %tasks, %dealt
%end = udiv i64 %scaled, %threads
%high = shl i64 %end, 32
%run = or i64 %high, %first
%run.at = getelementptr [{_LINE} x i64], ptr %pool, i64 %owner, i64 {3 * _LINE}
store atomic i64 %run, ptr %run.at release, align 8
%others = icmp ne i64 %dealt, %threads
br i1 %others, label %deal, label %own
own:
call void @work(ptr %pool, i64 0)
br label %join
join:
%done = load atomic i64, ptr %done.at acquire, align 8
%all = icmp eq i64 %done, %tasks
br i1 %all, label %finish, label %wait
wait:
call i32 @hotlap_yield()
br label %join
finish:
ret void
}}

define internal void @help(ptr %pool, i64 %member) nounwind {{
start:
br label %ask
ask:
%open = load atomic i64, ptr %pool monotonic, align 8
%over = icmp eq i64 %open, 0
br i1 %over, label %finish, label %again
again:
call void @work(ptr %pool, i64 %member)
call i32 @hotlap_yield()
br label %ask
finish:
ret void
}}
"""

if sys.platform == "win32":
    _YIELD = ctypes.windll.kernel32.SwitchToThread
else:
    _YIELD = ctypes.CDLL(None).sched_yield
llvm.add_symbol("hotlap_yield", ctypes.cast(_YIELD, ctypes.c_void_p).value)

_requests: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
_helpers: list[threading.Thread] = []


class ThreadPool:
    """One program's threads. All pools share the helpers, which join a call by `code.help`."""

    def __init__(self, code: Any, threads: int) -> None:
        self.code, self._members = code, range(1, threads)
        self._words = np.zeros(_LINE * (3 + threads), np.uint64)
        self._words[1] = threads
        self.address = ctypes.c_void_p(self._words.ctypes.data)
        _start_helpers(threads - 1)

    def run(self, program: Callable[[], None]) -> None:
        if not _helpers:
            _start_helpers(len(self._members))
        try:
            self._words[0] = True
            for member in self._members:
                _requests.put((self._help, member))
            program()
        finally:
            self._words[0] = False

    def _help(self, member: int) -> None:
        self.code.help(self.address, member)


def beside(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Call `function` on a helper thread, which then helps any program that is still running."""
    if not _helpers:
        _start_helpers(1)
    _requests.put((_fulfil, future := Future[Any](), function, arguments))
    return future


def _fulfil(future: Future[Any], function: Callable[..., Any], arguments: Any) -> None:
    try:
        future.set_result(function(*arguments))
    except BaseException as error:  # Even after a SystemExit, the caller must not wait for ever.
        future.set_exception(error)


def _start_helpers(count: int) -> None:
    # Two programs may run at once, each on its part of the cores.
    while count and len(_helpers) < max(count, machine.cores() - 1):
        helper = threading.Thread(None, _serve, "hotlap-helper", [_requests], daemon=True)
        helper.start()
        _helpers.append(helper)


def _forget_helpers() -> None:
    """A forked process has none of its parent's threads, and their queue may be locked."""
    global _requests
    _requests = queue.SimpleQueue()
    _helpers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)


def _serve(requests: queue.SimpleQueue[tuple[Any, ...]]) -> None:
    while True:
        operator.call(*requests.get())
