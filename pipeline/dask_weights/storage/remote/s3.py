"""`s3://`: s3fs finds the endpoint and the credentials; the fast path then signs and sends by itself."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import parse_qs, quote, urlsplit

from dask_weights.errors import ConfigError
from dask_weights.progress import TaskContext
from dask_weights.storage.base import Location
from dask_weights.storage.remote.answers import Answer, AnsweredTransport
from dask_weights.storage.remote.sessions import LoopAnswer, call
from dask_weights.storage.remote.sockets import SocketClient
from dask_weights.storage.remote.web import follow, range_headers
from dask_weights.storage.retries import EXPIRED, Fault
from dask_weights.storage.secrets import remember

T = TypeVar("T")
Opener = Callable[[Location], tuple[Any, str]]

CREDENTIAL_SECONDS = 30.0  # botocore renews temporary credentials ten minutes before they end
SETUP_SECONDS = 60.0  # finding credentials may involve other services and programs
_PROBE = "probe"


@dataclass(frozen=True, repr=False)
class _Route:
    """How the filesystem's own client would address and sign a request."""

    bucket_url: str
    region: str
    credentials: Any  # None if requests go unsigned
    client: SocketClient
    found_at: float


class S3Transport(AnsweredTransport):
    advice = "Check the keys and the endpoint in storage_options or the AWS settings of every node"

    def __init__(self, location: Location, opener: Opener, deadline: float, fast: bool) -> None:
        self._location, self._opener, self._deadline, self._fast = location, opener, deadline, fast
        self._lock = threading.RLock()
        self._overrides: dict[str, Any] = {}
        self._fs: Any = None
        self._route: _Route | None = None

    def get(self, path: str, byte_range: str | None, context: TaskContext) -> Answer:
        route = self._current_route(context)
        if route is None:
            return self._ask("get_object", context, Key=self._key(path), Range=byte_range)[0]
        answer = self._send(route, path, byte_range, context)
        region = answer.headers.get("x-amz-bucket-region", route.region)
        if answer.status in (301, 400) and region != route.region:
            answer.close()
            self._start_over(
                client_kwargs={**self._options().get("client_kwargs", {}), "region_name": region}
            )
            return self._send(self._current_route(context) or route, path, byte_range, context)
        return answer

    def listdir(self, path: str, context: TaskContext) -> list[str] | None:
        self._filesystem()
        prefix, names, token = self._key(f"{path}/" if path else ""), [], None
        while True:
            answer, page = self._ask(
                "list_objects_v2", context, Prefix=prefix, Delimiter="/", ContinuationToken=token
            )
            if answer.status == 403 and self.hides_absence(answer.headers["x-error-code"]):
                return None
            if answer.status != 200:
                raise self.refusal(answer, probing=False)
            names += [entry["Key"] for entry in page.get("Contents", ())]
            names += [entry["Prefix"] for entry in page.get("CommonPrefixes", ())]
            if not (token := page.get("NextContinuationToken")):
                break
        if prefix and not names:
            raise FileNotFoundError(prefix)
        return sorted(name.removeprefix(prefix) for name in names if name != prefix)

    def content_hash(self, path: str, context: TaskContext) -> str | None:
        # Equal ETags of this form mean equal contents, but for the constant that some gateways give.
        tag = self.stat(path, context).version or ""
        return f"s3-etag:{tag}" if re.fullmatch(r"(?!0{32})[0-9a-f]{32}(-\d+)?", tag) else None

    def refusal(self, answer: Answer, probing: bool) -> Fault:
        fault = super().refusal(answer, probing)
        if fault.cause == EXPIRED:
            self._start_over(skip_instance_cache=True)  # the credentials file may have been renewed
        return fault

    def _send(self, route: _Route, path: str, byte_range: str | None, context: TaskContext) -> Answer:
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest

        url = route.bucket_url + quote(self._key(path), safe="/~")
        request = AWSRequest("GET", url, headers={"x-amz-request-payer": "requester"} if self._payer else {})
        if route.credentials is not None:
            S3SigV4Auth(route.credentials, "s3", route.region).add_auth(request)
        return follow(
            route.client, url, url, range_headers(byte_range), dict(request.headers.items()), context
        )[0]

    def _ask(self, operation: str, context: TaskContext, **arguments: Any) -> tuple[Answer, dict[str, Any]]:
        """One attempt by the filesystem's client, past the retry loop of s3fs."""
        from botocore.exceptions import ClientError

        fs = self._filesystem()

        async def ask() -> dict[str, Any]:
            await fs.set_session()
            method = getattr(await fs.get_s3(self._bucket), operation)
            given = {name: value for name, value in arguments.items() if value is not None}
            try:
                return await method(
                    **fs._get_s3_method_kwargs(method, Bucket=self._bucket, **given, **fs.req_kw)
                )
            except ClientError as error:
                return error.response

        result = self._call(ask(), self._deadline, context)
        meta, stream = result["ResponseMetadata"], result.get("Body")
        code = result.get("Error", {}).get("Code") or ""
        headers = {**meta["HTTPHeaders"], "x-error-code": "" if code.isdecimal() else code}
        body = None if stream is None else (stream.read, stream.close)
        return LoopAnswer(meta["HTTPStatusCode"], headers, body, fs.loop, self._deadline, context), result

    def _current_route(self, context: TaskContext) -> _Route | None:
        with self._lock:
            fs, route = self._filesystem(context), self._route
            if self._fast and (route is None or route.found_at < time.monotonic() - CREDENTIAL_SECONDS):
                self._route = self._call(
                    _find_route(fs, self._bucket, self._deadline), SETUP_SECONDS, context
                )
                self._fast = self._route is not None
            return self._route

    def _filesystem(self, context: TaskContext | None = None) -> Any:
        with self._lock:
            if self._fs is None:
                fs, root = self._opener(Location(self._location.url, self._location.label, self._options()))
                call(fs.loop, fs.set_session(), SETUP_SECONDS, context or TaskContext())
                self._bucket, _, self._prefix = root.partition("/")
                self._fs, self._loop, self._payer = fs, fs.loop, fs.requester_pays
            return self._fs

    def _options(self) -> dict[str, Any]:
        import fsspec.config

        options = {**fsspec.config.conf.get("s3", {}), **self._location.options, **self._overrides}
        config = {
            "max_pool_connections": 64,
            "signature_version": "s3v4",
            **(options.get("config_kwargs") or {}),
        }
        # Our retries are the only ones.
        return options | {"config_kwargs": config | {"retries": {"total_max_attempts": 1}}}

    def _start_over(self, **overrides: Any) -> None:
        with self._lock:
            self._overrides |= overrides
            self._fs = self._route = None

    def _key(self, path: str) -> str:
        return f"{self._prefix}/{path}" if self._prefix else path

    def _call(self, work: Coroutine[Any, Any, T], deadline: float, context: TaskContext) -> T:
        from botocore.exceptions import NoCredentialsError

        try:
            return call(self._loop, work, deadline, context)
        except NoCredentialsError:
            advice = "Set AWS keys on every node, or pass storage_options={'anon': True} for a public bucket"
            raise Fault(f"no credentials were found. {advice}", kind=ConfigError) from None


async def _find_route(fs: Any, bucket: str, deadline: float) -> _Route | None:
    """None if a setting is in force that only botocore can honour."""
    from botocore.httpsession import get_cert_path
    from botocore.utils import get_environ_proxies

    await fs.set_session()
    client = await fs.get_s3(bucket)
    # One signed URL shows the addressing style, the endpoint and the signing scheme.
    signed = await client.generate_presigned_url("get_object", Params={"Bucket": bucket, "Key": _PROBE})
    url, query = signed.partition("?")[0], parse_qs(urlsplit(signed).query)
    try:
        trust, source = client._endpoint.http_session._verify, client._request_signer._credentials
    except AttributeError:
        return None
    credentials = await source.get_frozen_credentials() if query else None
    for secret in credentials[:3] if credentials else ():
        remember(secret)
    region = _signing_region(query) if query else client.meta.region_name
    config = client.meta.config
    if (
        fs.s3_additional_kwargs
        or config.proxies
        or config.client_cert
        or get_environ_proxies(url)
        or not region
    ):
        return None
    sockets = SocketClient(deadline, trust and str(get_cert_path(trust)))
    return _Route(url.removesuffix(_PROBE), region, credentials, sockets, time.monotonic())


def _signing_region(query: Mapping[str, list[str]]) -> str | None:
    scope = re.search(r"/\d{8}/([^/]+)/s3/aws4_request$", query.get("X-Amz-Credential", [""])[0])
    return scope[1] if scope and query["X-Amz-Algorithm"] == ["AWS4-HMAC-SHA256"] else None
