"""Requests that come and go while a model stays open. Start with `service.py`.

`layerfeed chat` uses the service as it is, and `http/` puts OpenAI's protocol in front of it.
"""
