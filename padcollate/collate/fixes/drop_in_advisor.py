"""The fixes that `default_collate` offers, by itself and as a field's rule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from padcollate._compat.torch_private import registered_collate
from padcollate._util.explanation import Advice
from padcollate.collate.collator import collate_code
from padcollate.collate.fixes.code_advisor import CodeAdvisor
from padcollate.collate.routing import Route, name_for
from padcollate.collate.ruleset import RuleSet, resolve
from padcollate.fields.column import Column
from padcollate.fields.context import Advisor, Context, Fault, Remedy
from padcollate.rules import Stack
from padcollate.structure.kinds import Batch, Sample
from padcollate.structure.paths import FieldPath
from padcollate.structure.walk import in_sample, leaves


class DropInAdvisor(Advisor):
    """Offers a `Collate` that fixes the failing field, and batches the others as torch does."""

    def __init__(self, drop_in: Callable[[list[Sample]], Batch]) -> None:
        self._drop_in = drop_in

    def advise(self, fault: Fault) -> Sequence[Advice]:
        walked = fault.context.walked
        # Rules cannot name the items of a list, so a fix goes on the list as a whole.
        paths = [path for path, _ in leaves(fault.context.first_sample)]
        whole = next((path for path in paths if fault.path[: len(path)] == path), fault.path)
        if whole != fault.path:
            remedies = (Remedy.EACH, Remedy.KEEP, Remedy.SCAN)
            fault = Fault(fault.context, whole, walked.values[whole], {}, remedies)
        rules = self.rules(fault.context, without=fault.path)
        advisor = CodeAdvisor(rules, collate_code, "padcollate.default_collate")
        # The same walk, as if a `Collate` had tried to stack the field.
        context = fault.context.with_advisor(advisor)
        context.walked.values.update(walked.values)
        context.walked.rules[fault.path] = Stack()
        return advisor.advise(fault._replace(context=context))

    def rules(self, context: Context, without: FieldPath | None = None) -> RuleSet:
        """`Collate("stack")`, with `default_collate` for the fields where the two differ."""
        rule = resolve(self._drop_in)
        routes = []
        for path, value in leaves(context.first_sample, _is_plain_container):
            is_excluded = without is not None and without[: len(path)] == path
            # A field that some samples lack is left to the Maybe that is offered for it.
            if _differs(value) and _is_in_all(context, path) and not is_excluded:
                routes.append(Route.start(name_for(path, context.samples, rule), rule))
        return RuleSet(tuple(routes), Stack())


def _is_plain_container(path: FieldPath, value: Any) -> bool:
    return in_sample(path, value) and not registered_collate(value)


def _is_in_all(context: Context, path: FieldPath) -> bool:
    parents = context.walked.values.get(path[:-1], ()) if path else ()
    return all(path[-1] in parent for parent in parents if isinstance(parent, Mapping))


def _differs(value: Any) -> bool:
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    is_subclass = isinstance(value, Tensor) and type(value) is not Tensor
    return is_sequence or is_subclass or registered_collate(value) is not None


class WholeFieldAdvisor(Advisor):
    """For `default_collate` as the rule of a field. Any fix goes on that whole field."""

    def __init__(self, field: Column) -> None:
        self._field = field
        self.is_silent = field.context.advisor.is_silent

    def advise(self, fault: Fault) -> Sequence[Advice]:
        field, remedies = self._field, (Remedy.PAD, Remedy.EACH, Remedy.KEEP, Remedy.SCAN)
        whole = Fault(field.context, field.path, field.values, {}, remedies)
        return field.context.advisor.advise(whole)
