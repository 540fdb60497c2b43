"""The server's routes."""

import time

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from layerfeed.batch.openai.completions import CHAT, TEXT
from layerfeed.batch.openai.embeddings import EMBEDDINGS
from layerfeed.serving.http.admission import Limits, Queue
from layerfeed.serving.http.encoding import json_response
from layerfeed.serving.http.errors import ApiError, api_error, unavailable
from layerfeed.serving.http.guard import HEALTH, Guard, LocalPages
from layerfeed.serving.http.inference import Inference
from layerfeed.serving.http.metrics import Counting, Metrics
from layerfeed.serving.service import Service
from layerfeed.storage.urls import redact

_MODELS = "/v1/models"


class App:
    """`asgi` answers for one service. It `is_local` if only this machine can reach it."""

    def __init__(
        self, service: Service, limits: Limits, *, api_key: str | None, is_local: bool
    ) -> None:
        self._service = service
        self._model = {
            "id": redact(str(service.model.name_or_path)),
            "object": "model",
            "created": int(time.time()),
            "owned_by": "layerfeed",
            "max_model_len": service.encoder.context,  # As vLLM calls it.
        }
        queue = Queue(limits)
        self._metrics = Metrics(service, queue)
        self.inference = Inference(service, str(self._model["id"]), queue, self._metrics)
        routes = [
            *(Route(url, self.inference, methods=["POST"]) for url in (CHAT, TEXT, EMBEDDINGS)),
            Route(_MODELS, self._list_models),
            Route(_MODELS + "/{id:path}", self._show_model),
            Route(HEALTH, self._show_health),
            Route("/metrics", self._show_metrics),
        ]
        self.asgi = Starlette(
            routes=routes,
            middleware=[
                Middleware(Counting, metrics=self._metrics, routes={each.path for each in routes}),
                Middleware(LocalPages),  # First, since a preflight has no key.
                Middleware(Guard, api_key=api_key, is_local=is_local),
            ],
            exception_handlers={404: _no_route, 405: _wrong_method, Exception: _failure},
        )
        self.asgi.router.redirect_slashes = False  # Few clients follow a redirect of a POST.

    async def _list_models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": [self._model]})

    async def _show_model(self, _: Request) -> Response:
        """Any name means the one model, as it does in a request."""
        return json_response(self._model)

    async def _show_health(self, _: Request) -> Response:
        if self._service.lasting_fault:  # Its message names the store, and this needs no key.
            return unavailable("The checkpoint has changed. Start the server again.").response()
        return json_response({"status": "ok"})

    async def _show_metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _no_route(request: Request, _: Exception) -> Response:
    message = (
        f"There is no route {request.scope['path'][:100]!r}. "
        f"Use {CHAT}, {TEXT}, {EMBEDDINGS} or {_MODELS}."
    )
    return ApiError(404, "not_found", message).response()


async def _wrong_method(request: Request, error: Exception) -> Response:
    headers = getattr(error, "headers", {})
    message = f"This route does not take {request.method[:20]}. Use {headers['Allow']}."
    return ApiError(405, "method_not_allowed", message, headers).response()


async def _failure(_: Request, error: Exception) -> Response:
    return api_error(error).response()
