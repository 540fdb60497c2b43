"""Rows for a `Service`, and waiting for their results."""

import queue

from layerfeed.batch.options.asked import Asked
from layerfeed.models.running.feed import runtime_of

# It keeps a random model from ending its reply, or writing a token that its text does not have.
LETTERS = {"logit_bias": dict.fromkeys(range(67, 93), 100)}


def row_for(service, prompt, limit, **options):
    asked = Asked(service.encoder, {"logprobs": 0} | options, takes_defaults=False)
    (row,) = asked.rows(None, service.encoder.encode(prompt, asked.variables), limit)
    return row


def results_of(service, rows, work=None):
    """Each row's result or exception. No pass starts before all have been submitted."""
    updates = queue.SimpleQueue()
    with runtime_of(service.model).turn():
        service.submit(work or service.generating, rows, updates.put)
    results = {}
    while len(results) < len(rows):
        row, _, result = updates.get()
        if result is not None:
            results[row] = result
    return [results[row] for row in rows]


def reply_to(service, prompt, limit, **options):
    """The row, and its result."""
    row = row_for(service, prompt, limit, **options)
    return row, results_of(service, [row])[0]
