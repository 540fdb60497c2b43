"""What a model reads."""

from layerfeed.models.running.feed import runtime_of


def watch_reads(model):
    """A list that gets the name of each unit whose read begins."""
    reader, names = runtime_of(model).pipeline.reader, []
    start = reader.start

    def note(unit, *arguments, **options):
        names.append(unit.name)
        return start(unit, *arguments, **options)

    reader.start = note
    return names
