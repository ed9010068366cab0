//! Calls to an MLflow server's REST API.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use base64::Engine;
use percent_encoding::percent_decode_str;
use serde_json::Value;
use ureq::http::{HeaderName, HeaderValue, Response, Uri, header};
use ureq::tls::{PemItem, RootCerts, parse_pem};
use ureq::{Body, RequestBuilder, SendBody};

use crate::data::without_secrets;
use crate::error::{Error, Result};
use crate::http;

const PATIENCE: Duration = Duration::from_secs(60);
/// The pause before each further attempt.
const PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];
const MOST_QUOTED_CHARACTERS: usize = 300;

/// An environment variable that is set and not empty.
pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// It has no `Debug`, which would show the credentials.
pub(super) struct Client {
    /// Without credentials.
    pub address: String,
    /// The bytes of artifacts that have been sent.
    pub uploaded: Arc<AtomicU64>,
    agent: ureq::Agent,
    headers: Vec<(HeaderName, HeaderValue)>,
    /// Blanked out of whatever the server says.
    secrets: Vec<String>,
}

impl Client {
    /// Takes credentials and certificates from MLflow's environment variables.
    pub fn new(uri: &str) -> Result<Self> {
        let parsed = uri.trim().parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let Some(authority) = parsed.as_ref().and_then(Uri::authority) else {
            return Err(Error::Usage("MLFLOW_TRACKING_URI must be the http or https address of a server".into()));
        };
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let in_uri = authority.as_str().rsplit_once('@').and_then(|(account, _)| account.split_once(':'));
        let account = variable("MLFLOW_TRACKING_USERNAME").zip(variable("MLFLOW_TRACKING_PASSWORD"));
        let account = account.or(in_uri.map(|(user, password)| (decode(user), decode(password))));
        let encode =
            |(user, password): &(String, String)| base64::prelude::BASE64_STANDARD.encode(format!("{user}:{password}"));
        let (basic, token) =
            (account.as_ref().map(encode), variable("MLFLOW_TRACKING_TOKEN").map(|token| token.trim().to_owned()));
        let authorization = basic
            .as_ref()
            .map(|basic| format!("Basic {basic}"))
            .or(token.as_ref().map(|token| format!("Bearer {token}")));
        let headers = [
            (header::AUTHORIZATION, authorization),
            (HeaderName::from_static("x-mlflow-workspace"), variable("MLFLOW_WORKSPACE")),
        ];
        let as_header = |(name, value): (HeaderName, String)| match value.parse() {
            Ok(value) => Ok((name, value)),
            Err(_) => Err(Error::Usage(format!("MLflow's {name} has a character that HTTP does not allow"))),
        };

        let is_insecure = variable("MLFLOW_TRACKING_INSECURE_TLS")
            .is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("true"));
        let mut tls = http::tls().disable_verification(is_insecure);
        if let Some(path) = variable("MLFLOW_TRACKING_SERVER_CERT_PATH") {
            let pem = fs::read(&path).map_err(Error::io("read", &path))?;
            let certificate =
                |item| if let Ok(PemItem::Certificate(certificate)) = item { Some(certificate) } else { None };
            tls = tls.root_certs(RootCerts::new_with_certs(&Vec::from_iter(parse_pem(&pem).filter_map(certificate))));
        }
        Ok(Self {
            address: without_secrets(uri.trim()).trim_end_matches('/').into(),
            uploaded: Arc::default(),
            // A redirect would take the run to a host that the user has not named.
            agent: http::client(tls, PATIENCE).http_status_as_error(false).max_redirects(0).build().new_agent(),
            headers: headers
                .into_iter()
                .filter_map(|(name, value)| Some((name, value?)))
                .map(as_header)
                .collect::<Result<_>>()?,
            secrets: [basic, token, account.map(|(_, password)| password)]
                .into_iter()
                .flatten()
                .filter(|secret| !secret.is_empty())
                .collect(),
        })
    }

    /// `None` if the server has no such thing.
    pub fn get(&self, endpoint: &str, (name, value): (&str, &str)) -> Result<Option<Value>> {
        let request = || self.signed(self.agent.get(self.url(endpoint))).query(name, value).call();
        match self.attempt(&PAUSES, request)? {
            (_, answer) if answer["error_code"] == "RESOURCE_DOES_NOT_EXIST" => Ok(None),
            answer => self.accepted(answer).map(Some),
        }
    }

    /// For a call that may be repeated without harm.
    pub fn post(&self, endpoint: &str, message: &Value) -> Result<Value> {
        self.post_with(&PAUSES, endpoint, message)
    }

    /// For one that would create a second thing, if only the answer to the first was lost.
    pub fn post_once(&self, endpoint: &str, message: &Value) -> Result<Value> {
        self.post_with(&[], endpoint, message)
    }

    /// Streams the file called `name` in `folder` to the artifacts at `path`.
    pub fn upload(&self, folder: &Path, name: &str, path: &str) -> Result<()> {
        let url = format!("{}/api/2.0/mlflow-artifacts/artifacts/{}/{name}", self.address, path.trim_matches('/'));
        let request = || {
            let file = File::open(folder.join(name))?;
            let request = self.signed(self.agent.put(&url)).header(header::CONTENT_LENGTH, file.metadata()?.len());
            request.send(SendBody::from_reader(&mut Counted { file, bytes: &self.uploaded }))
        };
        self.accepted(self.attempt(&PAUSES, request)?).map(drop)
    }

    pub fn failure(&self, problem: impl std::fmt::Display) -> Error {
        let blanked = self.secrets.iter().fold(problem.to_string(), |problem, secret| problem.replace(secret, "***"));
        let quoted: String = blanked.replace(char::is_control, " ").chars().take(MOST_QUOTED_CHARACTERS).collect();
        Error::Data(format!("MLflow at {}: {quoted}", self.address))
    }

    fn post_with(&self, pauses: &[Duration], endpoint: &str, message: &Value) -> Result<Value> {
        let request = || {
            self.signed(self.agent.post(self.url(endpoint))).content_type("application/json").send(message.to_string())
        };
        self.accepted(self.attempt(pauses, request)?)
    }

    fn url(&self, endpoint: &str) -> String {
        format!("{}/api/2.0/mlflow/{endpoint}", self.address)
    }

    fn signed<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        self.headers.iter().fold(request, |request, (name, value)| request.header(name, value))
    }

    /// The status and the answer, which is null unless it is JSON. A busy or unreachable server is tried again.
    fn attempt(
        &self,
        pauses: &[Duration],
        request: impl Fn() -> Result<Response<Body>, ureq::Error>,
    ) -> Result<Answer> {
        let read = |response: Response<Body>| {
            let (status, bytes) = (response.status(), response.into_body().read_to_vec()?);
            Ok((status, serde_json::from_slice(&bytes).unwrap_or_default()))
        };
        let mut answer = request().and_then(read);
        for &pause in pauses {
            if answer.as_ref().is_ok_and(|(status, _)| !status.is_server_error() && status.as_u16() != 429) {
                break;
            }
            std::thread::sleep(pause);
            answer = request().and_then(read);
        }
        answer.map_err(|cause| self.failure(cause))
    }

    fn accepted(&self, (status, answer): Answer) -> Result<Value> {
        let advice = match status.as_u16() {
            200..300 => return Ok(answer),
            401 | 403 => "check MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN",
            _ => answer["message"].as_str().unwrap_or("check MLFLOW_TRACKING_URI"),
        };
        Err(self.failure(format_args!("{status}; {advice}")))
    }
}

type Answer = (ureq::http::StatusCode, Value);

struct Counted<'a> {
    file: File,
    bytes: &'a AtomicU64,
}

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer).inspect(|&count| _ = self.bytes.fetch_add(count as u64, Relaxed))
    }
}
