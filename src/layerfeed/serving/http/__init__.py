"""OpenAI's protocol over HTTP, in front of a `Service`. Start with `app.py`.

`server.py` runs the app on a socket from `address.py`. A request passes `guard.py`, and
`inference.py` then takes it from its body to its answer: `admission.py` gives it a place in the
queue, `flight.py` follows its rows, `chunks.py` cuts its stream, and `responder.py` sends.
"""
