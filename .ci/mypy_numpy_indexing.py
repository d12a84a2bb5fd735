"""A mypy plugin that memoizes the overload resolution of `numpy.ndarray.__getitem__`.

NumPy 2.6 declares about 60 overloads of that method, and mypy binds all of them for every index
expression. It infers an argument again for each overload of the enclosing operator or function,
and does not cache index expressions, so `a[:, 0] * b[:, 1]` alone takes most of a second.

The plugin renames the overloads, and declares a plain `__getitem__` whose hook resolves them once
for each pair of array type and key type. The inferred types and the errors are NumPy's own.
"""

from mypy.nodes import ARG_POS, Argument, Block, FuncDef, OverloadedFuncDef, TempNode, Var
from mypy.plugin import Plugin

ARRAY_CLASS = "numpy.ndarray"
OVERLOADS_NAME = "__getitem_overloads__"


class NumpyIndexingPlugin(Plugin):
    def __init__(self, options):
        super().__init__(options)
        self._result_types = {}

    def get_customize_class_mro_hook(self, fullname):
        return replace_getitem if fullname == ARRAY_CLASS else None

    def get_method_hook(self, fullname):
        class_name, _, method_name = fullname.rpartition(".")
        if method_name != "__getitem__" or not (symbol := self.lookup_fully_qualified(class_name)):
            return None
        owner = symbol.node.get_containing_type_info(method_name)
        return self._infer_result_type if owner and owner.fullname == ARRAY_CLASS else None

    def _infer_result_type(self, context):
        [[key_type]] = context.arg_types
        if (result_type := self._result_types.get((context.type, key_type))) is not None:
            return result_type
        key = TempNode(key_type, context=context.context)
        with context.api.msg.filter_errors(filter_errors=False) as watcher:
            result_type, _ = context.api.expr_checker.check_method_call_by_name(
                OVERLOADS_NAME, context.type, [key], [ARG_POS], context.context
            )
        if not watcher.has_new_errors():
            self._result_types[context.type, key_type] = result_type
        return result_type


def replace_getitem(context):
    """Rename the overloads of `__getitem__` in the class `context.cls`, and add a plain method."""
    for statement in context.cls.defs.body:
        if isinstance(statement, OverloadedFuncDef) and statement.name == "__getitem__":
            for overload in statement.items:
                overload.func._name = overload.var._name = OVERLOADS_NAME
            arguments = [Argument(Var(name), None, None, ARG_POS, True) for name in ("self", "key")]
            context.cls.defs.body.append(FuncDef("__getitem__", arguments, Block([])))
            return


def plugin(version):
    return NumpyIndexingPlugin
