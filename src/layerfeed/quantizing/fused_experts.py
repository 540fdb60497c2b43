"""Parting experts that are stored in one tensor, since quantized formats store them one by one."""

from layerfeed.models.loading.quantizable import PROJECTIONS, Stack
from layerfeed.quantizing.tasks import Task
from layerfeed.weights.recipes.graph import Step, aten, view_of
from layerfeed.weights.recipes.rows import rows_of, without_needless_copies

_FIRST = Step(aten.select.int, (0, 0), {})


def split_stack(stack: Stack, stored_name: str, names: list[str] | None) -> list[Task] | None:
    """A task for each expert, or None if the stack's layout is not known.

    `names` are those that transformers expects for an expert's matrices, if it has any.
    """
    form = stack.form
    projection = stack.name.removesuffix("_bias")
    if form is None or projection not in PROJECTIONS:
        return None
    has_halves = projection == "gate_up_proj" and form.is_concatenated and not form.has_bias
    names = names or (["gate_proj", "up_proj"] if has_halves else [projection])
    # Other programs know the stored path best, if the checkpoint has one for the experts.
    is_named_alike = stored_name.endswith(f".experts.{stack.name}")
    path = stored_name.rpartition(".")[0] if is_named_alike else stack.path

    tasks = []
    for number in range(len(stack.recipe.meta)):
        recipe = rows_of(stack.recipe, number, number + 1)
        if recipe is None:
            return None
        recipe = without_needless_copies(recipe)
        modules = tuple(f"{path}.{number}.{name}" for name in names)
        if stack.is_bias:
            tasks.append(Task(f"{modules[0]}.bias", view_of(recipe, _FIRST)))
        else:
            tasks.append(Task(stored_name, recipe, modules, form.is_transposed))
    return tasks
