"""A FastAPI application on loopback that classifies uploaded images, and counts them."""

import base64
import io
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException, Request, UploadFile
from PIL import Image
from victims import to_nchw_pixels


@contextmanager
def start_upload_server(victim):
    """Yield the server's state. `format_response` receives one image's scores."""
    app = FastAPI()
    state = SimpleNamespace(
        row_count=0, tokens=set(), format_response=lambda scores: scores, select_status=lambda row_count: 200
    )

    def classify_image(content, request):
        state.row_count += 1
        state.tokens.add(request.headers.get("Authorization"))
        if (status := state.select_status(state.row_count)) != 200:
            raise HTTPException(status)
        pixels = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
        return state.format_response(victim(to_nchw_pixels(pixels[None]))[0].tolist())

    @app.post("/multipart")
    async def classify_form(file: UploadFile, request: Request):
        return classify_image(await file.read(), request)

    @app.post("/photos/", status_code=201)
    async def classify_photo(photo: UploadFile, request: Request):
        return classify_image(await photo.read(), request)

    @app.post("/v2/models/raw")
    async def classify_body(request: Request):
        return classify_image(await request.body(), request)

    @app.post("/base64")
    async def classify_json(document: dict, request: Request):
        text = document.get("image") or document["instances"][0]["b64"]
        return classify_image(base64.b64decode(text, validate=True), request)

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        state.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield state
        finally:
            server.should_exit = True
            thread.join()
