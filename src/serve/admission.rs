//! Which requests are let in, and what the others are told.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::Error;

pub(super) const MOST_BODY_BYTES: usize = 1 << 20;
/// A request holds its place in the queue while its body arrives.
const BODY_PATIENCE: Duration = Duration::from_secs(10);

/// A place in the queue. It goes with the work, so a client that leaves frees it only once that is dropped.
pub(super) type Place = OwnedSemaphorePermit;

pub(super) struct Refusal(pub StatusCode, pub String);

impl Refusal {
    pub fn bad(problem: impl Into<String>) -> Self {
        Self(StatusCode::BAD_REQUEST, problem.into())
    }

    pub fn unless_within(what: &str, amount: usize, limit: usize) -> Result<(), Self> {
        if amount <= limit { Ok(()) } else { Err(Self::bad(format!("{what} is {amount}, and the limit is {limit}"))) }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status =
            if matches!(error, Error::Usage(_)) { StatusCode::BAD_REQUEST } else { StatusCode::INTERNAL_SERVER_ERROR };
        Self(status, error.to_string())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let retry = (self.0 == StatusCode::SERVICE_UNAVAILABLE).then_some([(header::RETRY_AFTER, "1")]);
        (self.0, retry, Json(json!({"error": self.1}))).into_response()
    }
}

/// A web site can point a name of its own at a loopback address, but its requests still carry that name.
pub(super) fn ensure_local_host(headers: &HeaderMap) -> Result<(), Refusal> {
    let is_local = |authority: Authority| {
        let address = authority.host().trim_matches(['[', ']']).parse();
        authority.host().eq_ignore_ascii_case("localhost")
            || address.is_ok_and(|address: IpAddr| address.to_canonical().is_loopback())
    };
    match headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok()).is_some_and(is_local) {
        true => Ok(()),
        false => Err(Refusal(StatusCode::FORBIDDEN, "this server answers only as localhost; see --host".into())),
    }
}

/// The request's JSON body, and its place in the `queue`.
pub(super) async fn admit<T: DeserializeOwned>(
    queue: &Arc<Semaphore>,
    request: Request,
) -> Result<(T, Place), Refusal> {
    let (Parts { headers, .. }, body) = request.into_parts();
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    // A browser lets another site post forms and plain text here, but not JSON.
    let is_json = text(header::CONTENT_TYPE).is_some_and(|kind| kind.starts_with("application/json"));
    if headers.contains_key(header::ORIGIN) && !is_json {
        return Err(Refusal(StatusCode::UNSUPPORTED_MEDIA_TYPE, "the Content-Type must be application/json".into()));
    }
    let too_large = || Refusal(StatusCode::PAYLOAD_TOO_LARGE, format!("a request may have {MOST_BODY_BYTES} bytes"));
    if text(header::CONTENT_LENGTH).and_then(|length| length.parse::<u64>().ok()) > Some(MOST_BODY_BYTES as u64) {
        return Err(too_large());
    }
    let busy = |_| Refusal(StatusCode::SERVICE_UNAVAILABLE, "the queue is full; try again in a moment".into());
    let place = queue.clone().try_acquire_owned().map_err(busy)?;
    let body = tokio::time::timeout(BODY_PATIENCE, axum::body::to_bytes(body, MOST_BODY_BYTES)).await;
    let body = body
        .map_err(|_| Refusal(StatusCode::REQUEST_TIMEOUT, "the body came too slowly".into()))?
        .map_err(|_| too_large())?;
    let Json(asked) = Json::from_bytes(&body).map_err(|rejection| Refusal::bad(rejection.body_text()))?;
    Ok((asked, place))
}
