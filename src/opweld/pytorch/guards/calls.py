"""Decides how each call of the traced code is made.

Python code that is watched needs nothing. Any other callable must be in a table here, or be known
to depend only on its arguments. What is neither ends the trace.
"""

import collections
import contextvars
import copyreg
import functools
import importlib
import inspect
import logging
import operator
import os
import sys
import time
import types
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from opweld.pytorch.guards import attributes, containers, kinds, places, trust
from opweld.pytorch.guards.containers import watched_call
from opweld.pytorch.guards.kinds import MISSING, is_a, is_tensor
from opweld.pytorch.guards.ledger import Ledger
from opweld.pytorch.guards.purity import is_pure
from opweld.pytorch.guards.trust import Trust

# These look at their caller's frame, so nothing may stand between.
_FRAME_READERS = (super, locals, globals, eval, exec, sys._getframe)
_ITERATING = (list, tuple, iter, next, enumerate, zip, reversed, collections.deque)
# Pure, and written with so much Python that to guard it all would slow each call.
_INTROSPECTION = (
    *(inspect.signature, inspect.getfullargspec, inspect.getmodule, inspect.getattr_static),
    *(collections.namedtuple, copyreg._slotnames, logging.getLogger, os.fspath),  # type: ignore[attr-defined]
    *(warnings.catch_warnings, warnings.simplefilter, warnings.filterwarnings),
)
_LOGGING = ("debug", "info", "warning", "error", "exception", "critical", "log")


def consuming_call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As `watched_call`, for a function that may look into what its callbacks give it."""
    return function(*args, **kwargs)


class Calls:
    """`substitute` gives another function to run for a callable, or None. Inside `untraced`,
    tensors are real."""

    def __init__(
        self,
        ledger: Ledger,
        substitute: Callable[[Any], Any],
        untraced: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._ledger, self._substitute, self._untraced = ledger, substitute, untraced
        self._context = contextvars.copy_context()
        # The context variables that the code has set, with their first values.
        self.variables_set: dict[Any, Any] = {}
        handlers: dict[Any, Callable[..., Any]] = {
            **dict.fromkeys((getattr, hasattr, object.__getattribute__), self._load_attribute),
            **dict.fromkeys((setattr, delattr), self._store_attribute),
            **dict.fromkeys((object.__setattr__, object.__delattr__), self._store_directly),
            **dict.fromkeys((type.__setattr__, type.__delattr__), self._store_directly),
            **dict.fromkeys((object.__reduce_ex__, object.__reduce__), self._take_apart),
            **dict.fromkeys((len, bool), self._measure),
            **dict.fromkeys((isinstance, type, callable, object.__new__), self._classify),
            **dict.fromkeys(_ITERATING, self._iterate),
            **dict.fromkeys((dict, collections.OrderedDict), self._make_mapping),
            **dict.fromkeys((functools.partial, types.SimpleNamespace, weakref.ref), watched_call),
            **dict.fromkeys((print, time.sleep), self._defer),
            **dict.fromkeys((getattr(logging.Logger, x) for x in _LOGGING), self._defer),
            **dict.fromkeys((getattr(logging, x) for x in _LOGGING), self._defer),
            **dict.fromkeys(_INTROSPECTION, self._introspect),
            **dict.fromkeys((importlib.import_module, __import__), self.import_module),
            type.__getattribute__: self._load_attribute,
            types.ModuleType.__getattribute__: self._load_attribute,
            logging.Logger.isEnabledFor: self._remembered,
            vars: self._read_attributes,
            dir: self._take_apart,
            id: self._identify,
            operator.getitem: lambda _, container, key: _get_item(container, key),
            warnings.warn: self._warn,
            contextvars.ContextVar.get: self._read_context,
            contextvars.ContextVar.set: self._set_context,
            contextvars.ContextVar.reset: watched_call,
        }
        self._handlers = {id(function): handler for function, handler in handlers.items()}

    def replacement(self, function: Any) -> Callable[..., Any] | None:
        """What to call in the place of `function`, unless it can be called as it is."""
        inner = function.__func__ if type(function) is types.MethodType else function
        if any(inner is x for x in _FRAME_READERS):
            return None
        if self._is_watched(inner) and self._substitute(function) is None:
            return None
        return functools.partial(self.call, function)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (other := self._substitute(function)) is not None:
            return watched_call(other, *args, **kwargs)
        return self.call_as_it_is(function, *args, **kwargs)

    def call_as_it_is(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        ledger, kind = self._ledger, type(function)
        if handler := self._handlers.get(id(function)):
            return handler(function, *args, **kwargs)
        if self._is_watched(function):
            return watched_call(function, *args, **kwargs)
        if kind is types.MethodType:
            return self.call(function.__func__, function.__self__, *args, **kwargs)
        if kind is functools.partial:
            return self.call(function.func, *function.args, *args, **function.keywords | kwargs)
        if kind is kinds.CACHED_FUNCTION:
            return self._remembered(function, *args, **kwargs)
        if issubclass(kind, weakref.ref) and ledger.place_of(function):
            return ledger.read(function, weakref.ref.__call__)
        if kind in (operator.attrgetter, operator.itemgetter) and len(args) == 1:
            get = _get_item if kind is operator.itemgetter else _get_path
            found = tuple(watched_call(get, args[0], key) for key in function.__reduce__()[1])
            return found if len(found) > 1 else found[0]
        if (method := _unbound(function)) is not None:
            return self.call(method, function.__self__, *args, **kwargs)
        if (
            is_a(function, kinds.C_METHODS)
            and args
            and issubclass(function.__objclass__, kinds.CONTAINERS)
        ):
            return containers.call(ledger, function, args[0], args[1:], kwargs)
        if self._passes_on(function):
            return function(*args, **kwargs)
        return self._call_pure(function, *args, **kwargs)

    def import_module(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A module's own code runs once, so it is no part of the trace."""
        self._ledger.deep(args[0])
        with self._untraced():
            return function(*args, **kwargs)

    def _is_watched(self, function: Any) -> bool:
        """Whether all that a call does is done by Python code that is watched."""
        if id(function) in self._handlers:
            return False
        kind, ledger = type(function), self._ledger
        if kind is types.FunctionType:
            return trust.trust_in(function.__code__) is not Trust.TRUSTED
        if kind in kinds.BOUND_IN_C or kind in kinds.C_METHODS or kind is types.MethodType:
            return False
        method = attributes.special_method(ledger, function, "__call__")
        if method is not type.__call__ and method is not kinds.class_dict(type)["__call__"]:
            return type(method) is types.FunctionType and self._is_watched(method)
        makers = (
            attributes.in_classes(ledger, function.__mro__, x) for x in ("__new__", "__init__")
        )
        return all(
            x is object.__new__ or x is object.__init__ or self._is_watched_method(x)
            for x in makers
        )

    def _is_watched_method(self, method: Any) -> bool:
        method = method.__func__ if type(method) is staticmethod else method
        return type(method) is types.FunctionType and self._is_watched(method)

    def _passes_on(self, function: Any) -> bool:
        """A compiled model inside a trace only calls its own function, which is watched."""
        method = function if type(function) is types.FunctionType else type(function).__call__
        return getattr(method, "passes_on", False) is True

    def _call_pure(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_pure(function):
            title = _title(function)
            is_random = "random" in title.lower() or "Generator" in title
            way = (
                "draw with torch.rand and its default generator" if is_random else "call it outside"
            )
            self._ledger.refuse(f"the model calls {title}, which a trace cannot follow; {way}")
        self._ledger.deep((args, kwargs))
        if function is str.format or function is str.format_map:  # "{0.name}" reads an attribute
            for x in (*args, *kwargs.values()):
                attributes.read_all(self._ledger, x)
        if function in (map, filter, functools.reduce) or "key" in kwargs:
            args = tuple(map(self._as_callback, args))
            kwargs = {name: self._as_callback(x) for name, x in kwargs.items()}
        elif hidden := [x for x in (*args, *kwargs.values()) if self._hides_work(x)]:
            self._ledger.refuse(
                f"the model hands {_title(hidden[0])} to {_title(function)}; wrap it in a lambda"
            )
        return consuming_call(function, *args, **kwargs)

    def _as_callback(self, x: Any) -> Any:
        return (self.replacement(x) or x) if callable(x) and not hasattr(type(x), "__iter__") else x

    def _hides_work(self, x: Any) -> bool:
        is_routine = type(x) in (*kinds.BOUND_IN_C, *kinds.C_METHODS, kinds.CACHED_FUNCTION)
        return is_routine and (id(x) in self._handlers or not is_pure(x))

    def _load_attribute(self, function: Any, x: Any, name: Any, *default: Any) -> Any:
        self._ledger.deep(name)
        if is_a(name, str):
            attributes.load(self._ledger, x, name)
        return watched_call(function, x, name, *default)

    def _store_attribute(self, function: Any, x: Any, name: str, *value: Any) -> Any:
        self._ledger.deep(name)
        attributes.store(self._ledger, x, name, value[0] if value else MISSING)
        return watched_call(function, x, name, *value)

    def _store_directly(self, function: Any, x: Any, name: str, *value: Any) -> Any:
        self._ledger.deep(name)
        attributes.store_directly(self._ledger, x, name, value[0] if value else MISSING)
        return watched_call(function, x, name, *value)

    def _read_attributes(self, function: Any, *x: Any) -> Any:
        if not x:
            self._ledger.refuse("the model calls vars() on its own frame; use locals()")
        return self._load_attribute(getattr, *x, "__dict__")

    def _take_apart(self, function: Any, x: Any, *args: Any) -> Any:
        attributes.read_all(self._ledger, x)
        return watched_call(function, x, *args)

    def _measure(self, function: Any, *args: Any) -> Any:
        for x in args:
            self._ledger.size(x)
        return watched_call(function, *args)

    def _classify(self, function: Any, *args: Any) -> Any:
        for x in args[1:]:
            self._ledger.deep(x)
        return function(*args)

    def _identify(self, function: Any, x: Any) -> int:
        self._ledger.compares_containers |= kinds.container_base(x) is not None
        self._ledger.whole(x) if type(x) is str else None
        return id(x)

    def _iterate(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function is iter and len(args) > 1:
            return watched_call(iter, self._as_callback(args[0]), *args[1:])
        for x in (*args[: 1 if function is next else None], *kwargs.values()):
            (self._ledger.keys if type(x) is dict else self._ledger.whole)(x)
        return watched_call(function, *args, **kwargs)

    def _make_mapping(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        for x in args:
            (self._ledger.whole if is_a(x, Mapping) else self._ledger.deep)(x)
        return watched_call(function, *args, **kwargs)

    def _introspect(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._ledger.deep((args, kwargs))
        result = function(*args, **kwargs)
        if is_a(result, logging.Logger):
            self._ledger.adopt(result)
        return result

    def _remembered(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A cached function runs for real, and each call asks it again, as the model would."""
        ledger, pending = self._ledger, [*args, *kwargs.values()]
        hash(tuple(pending))
        ledger.deep(pending)
        while pending:
            if is_tensor(x := pending.pop()):
                ledger.refuse("the model passes a tensor to a cached function")
            ledger.pin(x)
            pending += x if is_a(x, tuple | frozenset) else ()
        ledger.adopt(function)
        with self._untraced():
            return ledger.read(function, places.result_of, args, tuple(kwargs.items()))

    def _read_context(self, function: Any, variable: Any, *default: Any) -> Any:
        is_unchanged = variable.get(MISSING) is self._context.get(variable, MISSING)
        if is_unchanged and self._ledger.place_of(variable):
            self._context.run(self._ledger.read, variable, function, MISSING)
        return function(variable, *default)

    def _set_context(self, function: Any, variable: Any, value: Any) -> Any:
        self.variables_set.setdefault(variable, variable.get(MISSING))
        return function(variable, value)

    def _defer(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        stream = kwargs.pop("file", None)
        if stream is not None and stream is not sys.stdout:
            kwargs["file"] = stream
        self._ledger.journal.defer(_repeat, function, self._as_now(args), self._as_now(kwargs))

    def _warn(
        self, function: Any, message: Any, category: Any = None, *_: Any, **named: Any
    ) -> None:
        frame = sys._getframe()
        while frame.f_back and trust.trust_in(frame.f_code) is Trust.TRUSTED:
            frame = frame.f_back
        self._ledger.adopt(frame.f_globals)
        where = frame.f_code.co_filename, frame.f_lineno, frame.f_globals
        self._ledger.journal.defer(_warn_at, message, category or UserWarning, *where)

    def _as_now(self, x: Any) -> Any:
        """A copy of what is to be shown later, by when the code may have changed it."""
        if is_tensor(x):
            return x.clone()
        if type(x) not in (tuple, list, dict):
            return x
        self._ledger.whole(x)
        if type(x) is dict:
            return {key: self._as_now(item) for key, item in x.items()}
        return type(x)(map(self._as_now, x))


@trust.watched
def _get_item(container: Any, key: Any) -> Any:
    return container[key]


@trust.watched
def _get_path(x: Any, path: str) -> Any:
    for name in path.split("."):
        x = getattr(x, name)
    return x


def _repeat(function: Any, args: Any, kwargs: Any) -> None:
    function(*args, **kwargs)


def _warn_at(message: Any, category: Any, file: str, line: int, scope: dict[str, Any]) -> None:
    registry = scope.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, file, line, scope.get("__name__"), registry)


def _unbound(function: Any) -> Any:
    """The method in C that `function` is, bound to an instance."""
    if type(function) not in kinds.BOUND_IN_C or is_a(function.__self__, types.ModuleType):
        return None
    owner = function.__self__
    found: Any = (kinds.class_dict(kind).get(function.__name__) for kind in type(owner).__mro__)
    methods = (x for x in found if is_a(x, kinds.C_METHODS))
    return next((x for x in methods if owner is not None and x.__get__(owner) == function), None)


def _title(function: Any) -> str:
    name = getattr(function, "__qualname__", None) or f"a {type(function).__name__}"
    name = name.rpartition(".")[2] if "pybind" in name else name
    module = getattr(function, "__module__", None)
    return f"{module}.{name}" if module not in (None, "builtins") and " " not in name else name
