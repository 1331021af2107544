"""Mends Triton's interpreter, and spares it work that changes no result. That makes it over twice as quick."""

import dataclasses
from functools import cached_property


def adjust(interpreter):
    """Takes the module `triton.runtime.interpreter`."""
    read_loop_bounds_as_items(interpreter)
    patch_the_language_once_for_each_launch(interpreter)
    type_tuples_on_demand(interpreter.tl.core)
    remember_numpy_types(interpreter)
    # It would repeat every integer operation in 64 bits, for an assertion that only its debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def read_loop_bounds_as_items(interpreter):
    """Triton 3.6 reads a loop's bound with `int(array)`, which NumPy refuses from 2.4 on."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


def patch_the_language_once_for_each_launch(interpreter):
    """Triton patches `triton.language` anew at each call of a jitted function, and undoes that only after a launch."""
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    scopes = {}  # What is patched depends on the module of the function that is called.

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def launch_unpatched(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_unpatched


def type_tuples_on_demand(core):
    """Every tensor's shape is one of Triton's tuples, each of which works out a type that is hardly ever read."""
    initialize = core.tuple.__init__

    def initialize_untyped(self, args, type=None):
        if type is None:
            self.values = list(args)
        else:
            initialize(self, args, type)

    core.tuple.__init__ = initialize_untyped
    core.tuple.type = cached_property(lambda self: core._type_for_tuple_values(self.values))
    core.tuple.type.__set_name__(core.tuple, "type")


def remember_numpy_types(interpreter):
    """Triton builds its table of them at each look-up."""
    look_up = interpreter._get_np_dtype
    known = {}

    def look_up_once(dtype):
        if dtype.name not in known:
            known[dtype.name] = look_up(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = look_up_once
