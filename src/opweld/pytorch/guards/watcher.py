"""Follows one thread's Python code, instruction by instruction, while it is traced."""

import contextlib
import contextvars
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NoReturn

from opweld.errors import Unsupported
from opweld.ir.source import Source
from opweld.pytorch.guards import attributes, kinds, stack
from opweld.pytorch.guards.actions import Actions
from opweld.pytorch.guards.calls import Calls, consuming_call
from opweld.pytorch.guards.containers import watched_call
from opweld.pytorch.guards.instructions import steps_of
from opweld.pytorch.guards.kinds import is_a
from opweld.pytorch.guards.ledger import Ledger
from opweld.pytorch.guards.places import Place, Test
from opweld.pytorch.guards.trust import Trust, is_users_own, starts_aside, trust_in

_BRIDGES = (watched_call.__code__, consuming_call.__code__)
_TEXT_METHODS = ("__repr__", "__str__", "__format__")

# The watcher of the trace that this thread is running.
current_watcher: contextvars.ContextVar["Watcher | None"] = contextvars.ContextVar(
    "opweld_watcher", default=None
)


class Abandoned(BaseException):
    """Ends a trace. The model's own `except Exception` does not catch it."""


class EagerOnly(Unsupported):
    """Dynamo would not do as eager does either."""


class Retrace(BaseException):
    """The trace has learnt something that it needed from the start."""


class Watcher:
    """`failure` is the first reason why the trace cannot be used, and `failed_at` the user's line.

    They are kept, so that a model which catches everything hides nothing.
    """

    def __init__(
        self,
        vary: Callable[[Place, Any], Any],
        substitute: Callable[[Any], Any],
        untraced: Callable[[], contextlib.AbstractContextManager[Any]],
        interrupts: list[Any],
    ) -> None:
        self.ledger = Ledger(self.refuse, vary)
        self.calls = Calls(self.ledger, substitute, self._untraced)
        self.failure: Exception | None = None
        self.failed_at: Source | None = None
        self._real_tensors, self._interrupts = untraced, interrupts
        self._own_cells: dict[int, Any] = {}
        self._is_aside = False

    @contextlib.contextmanager
    def attending(self) -> Iterator[None]:
        """Inside, this is the thread's current watcher."""
        token = current_watcher.set(self)
        try:
            yield
        finally:
            current_watcher.reset(token)

    def run(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Makes the call, with which the ledger was started. Its writes are not yet undone."""
        if not stack.is_readable():
            self.refuse(f"Python {sys.version.split()[0]} has frames that opweld cannot read")
        context = contextvars.copy_context()
        result = context.run(self._run, function, args, kwargs)
        if any(
            context.get(x, kinds.MISSING) is not old for x, old in self.calls.variables_set.items()
        ):
            self.refuse("the model leaves a context variable changed")
        if self.ledger.journal.has_changed_arrays():
            self.refuse("the model changes a NumPy array that outlives the call; use a buffer")
        if self.failure:
            raise Abandoned
        return result

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """How trusted code calls the model's."""
        with self.switched(True):
            return self.calls.call(function, *args, **kwargs)

    @contextlib.contextmanager
    def switched(self, on: bool) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(self._on_call if on else None)
        try:
            yield
        finally:
            sys.settrace(before)

    @contextlib.contextmanager
    def forgiving(self) -> Iterator[None]:
        """For an attempt that has another way: a failure inside ends only the block."""
        before = self.failure, self.failed_at
        with contextlib.suppress(Abandoned, RuntimeError):
            yield
        self.failure, self.failed_at = before
        self.stop_if_interrupted()

    def note_failure(self, error: Exception) -> None:
        if self.failure is None:
            self.failure, self.failed_at = error, own_line()

    def fail(self, error: Exception) -> NoReturn:
        self.note_failure(error)
        raise Abandoned from error

    def refuse(self, message: str) -> NoReturn:
        self.fail(Unsupported(message, own_line()))

    def stop_if_interrupted(self) -> None:
        """Ctrl-C is held back while PyTorch's state is half changed, and is felt here."""
        if self._interrupts and self.failure is None:
            self.fail(InterruptedError())

    def _run(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        # Python 3.12 reports instructions only if some frame has asked before tracing starts.
        sys._getframe().f_trace_opcodes = True
        return self.call(function, *args, **kwargs)

    @contextlib.contextmanager
    def _untraced(self) -> Iterator[None]:
        with self.switched(False), self._real_tensors():
            yield

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._is_aside:
            return None
        code, caller = frame.f_code, frame.f_back
        is_ours = caller is not None and (caller.f_trace_opcodes or caller.f_code in _BRIDGES)
        if not is_ours and starts_aside(code):
            self._is_aside, frame.f_trace_lines = True, False
            return self._on_aside_event
        if (trust := trust_in(code)) is Trust.TRUSTED or trust is Trust.LIBRARY and not is_ours:
            if is_ours and code.co_name in _TEXT_METHODS:
                self._notice_text(stack.Slots(frame)[0])
            return None
        actions = Actions(self.ledger, self.calls, frame, self._own_cells)
        if trust is Trust.LIBRARY and _is_finalizer(code, actions.slots):
            return None
        if caller is not None and caller.f_code is consuming_call.__code__:
            self.ledger.feeds_c.add(code)
        self._safely(self._enter, frame, actions.slots)
        steps = steps_of(code)

        def on_event(frame: FrameType, event: str, value: Any) -> None:
            if event == "opcode":
                if (step := steps.get(frame.f_lasti)) is not None:
                    action = getattr(actions, step.action)
                    if not self._safely(action, step.top, step.argument):
                        _disarm(actions.slots, *step)
            elif event == "return":
                frame.f_trace = None  # It holds the frame, and so the call's tensors.
                if code in self.ledger.feeds_c:
                    self._safely(self.ledger.deep, value)

        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = on_event, False, True
        return on_event

    def _on_aside_event(self, frame: FrameType, event: str, _: Any) -> None:
        self._is_aside &= event != "return"

    def _safely(self, action: Callable[..., Any], *args: Any) -> bool:
        """An exception from a trace function would end the watch, and later writes would stay."""
        try:
            self.stop_if_interrupted()
            action(*args)
        except Abandoned:
            return False
        except Exception as error:  # noqa: BLE001
            self.note_failure(error)
            return False
        return True

    def _enter(self, frame: FrameType, slots: stack.Slots) -> None:
        code, ledger, function = frame.f_code, self.ledger, slots.function()
        ledger.adopt(frame.f_globals) if code.co_name != "<module>" else None
        names = list(dict.fromkeys((*code.co_varnames, *code.co_cellvars)))
        for name in code.co_cellvars:
            cell = slots[names.index(name)]
            self._own_cells[id(cell)] = cell
        if ledger.place_of(function) is None and code.co_argcount and "." in code.co_qualname:
            # An operator or a property has led here, so the class is where the function was found.
            owner = slots[0]
            owner = owner.cell_contents if id(owner) in self._own_cells else owner
            if owner is not stack.NULL and not code.co_name.startswith("<"):
                found = attributes.special_method(ledger, owner, code.co_name)
                if found is function or is_a(found, property) and found.fget is function:
                    ledger.adopt(function)
        place = ledger.place_of(function)
        may_change = is_users_own(code.co_filename)
        for name in ("__code__", "__defaults__", "__kwdefaults__") if place else ():
            value = getattr(function, name)
            inner = tuple(value.values()) if is_a(value, dict) else value
            is_plain = name == "__code__" or kinds.is_plain(inner)
            if may_change or not is_plain or place and place.test is Test.TYPE:
                ledger.whole(ledger.read(function, getattr, name))

    def _notice_text(self, x: Any) -> None:
        if is_a(x, kinds.SYMBOLIC) or kinds.is_tensor(x):
            message = (
                "the model makes text of a value that only a call has; pass it to print itself"
            )
            self.note_failure(Unsupported(message, own_line()))


def running_watcher() -> Watcher:
    watcher = current_watcher.get()
    assert watcher is not None, "a trace is running"
    return watcher


def _is_finalizer(code: CodeType, slots: stack.Slots) -> bool:
    """Any instruction may free an object, and so start a callback that gets a dead reference."""
    references = (
        x for x in map(slots.__getitem__, range(code.co_argcount)) if is_a(x, weakref.ref)
    )
    return any(weakref.ref.__call__(x) is None for x in references)


def _abandon(*_: Any, **__: Any) -> NoReturn:
    raise Abandoned


# Whatever is done with one of these ends the trace.
_Mine = type(
    "Mine",
    (),
    {
        f"__{name}__": _abandon
        for name in [
            "call",
            "getattr",
            "setattr",
            "delattr",
            "getitem",
            "setitem",
            "delitem",
            "iter",
            "next",
            "bool",
            "contains",
            "enter",
            "exit",
            "hash",
            "eq",
            "add",
            "radd",
            "iadd",
            "mul",
            "rmul",
            "imul",
            "ior",
            "iand",
            "isub",
            "ixor",
            "format",
            "index",
        ]
    },
)


def _disarm(slots: stack.Slots, action: str, top: int, argument: Any) -> None:
    """Makes an instruction that was refused raise, in the frame's own way, and do nothing."""
    if action in ("call", "call_unpacked"):
        slots[top - argument + (slots[top - argument] is stack.NULL)] = _abandon
    elif action in (
        "iterate",
        "advance",
        "enter",
        "contains",
        "store_attribute",
        "delete_attribute",
    ):
        slots[top] = _Mine()
    elif action in ("operate", "load_item", "store_item", "delete_item"):
        slots[top - 1] = _Mine()


def own_line() -> Source | None:
    """The innermost line that is in no library, or else the innermost that is watched."""
    watched = None
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        source = Source(code.co_filename, frame.f_lineno, code.co_name)
        if is_users_own(code.co_filename) and not code.co_filename.startswith("<eval_with_key"):
            return source
        watched = watched or (source if trust_in(code) is Trust.USER else None)
        frame = frame.f_back
    return watched
