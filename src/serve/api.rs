//! The routes.

use std::convert::Infallible;
use std::sync::{Arc, mpsc};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::{Semaphore, oneshot};

use super::admission::{MOST_BODY_BYTES, Refusal, admit, ensure_local_host};
use super::models::{Job, Model, Worker};
use super::writing::{Generation, Task};
use crate::error::Result;
use crate::models::{NamedPrediction, Sampler, Sampling};

const MOST_TEXTS: usize = 1024;
const MOST_PROMPT_CHARACTERS: usize = 10_000;
const MOST_TOKENS: usize = 10_000;
const MOST_LISTED: usize = 100;

/// The page may use nothing but its own files and this API.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    frame-ancestors 'none'; form-action 'none'; base-uri 'none'";
const FILES: [(&str, &str, &str); 3] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page/page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("page/page.js")),
];

struct App {
    models: Vec<Model>,
    queue: Arc<Semaphore>,
    places: usize,
}

type Shared = State<Arc<App>>;
type Answer = Result<Response, Refusal>;

pub(super) fn router(models: Vec<Model>, places: usize, is_loopback: bool) -> Router {
    let guard = move |request: Request, next: Next| async move {
        is_loopback.then(|| ensure_local_host(request.headers())).transpose()?;
        let headers = [
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-store"),
        ];
        Ok::<_, Refusal>((headers, next.run(request).await))
    };
    let with_file = |router: Router<_>, (path, kind, content): (_, &'static str, &'static str)| {
        router.route(path, get(move || async move { ([(header::CONTENT_TYPE, kind)], content) }))
    };
    FILES
        .into_iter()
        .fold(Router::new(), with_file)
        .route("/api/models", get(describe))
        .route("/api/predict", post(predict))
        .route("/api/generate", post(generate))
        .route("/api/next", post(next_words))
        .route("/api/similar", post(similar))
        .fallback(async || Refusal(StatusCode::NOT_FOUND, "there is no such path; see /api/models".into()))
        .layer(middleware::from_fn(guard))
        .with_state(Arc::new(App { models, queue: Arc::new(Semaphore::new(places)), places }))
}

impl App {
    /// The worker of the model with this `name`, or of the only one that `pick` takes for a `kind`.
    fn find<'a, T>(&'a self, name: Option<&str>, kind: &str, pick: fn(&'a Worker) -> Option<T>) -> Result<T, Refusal> {
        let named = self.models.iter().filter(|model| name.is_none_or(|name| name == model.name));
        let mut fitting = named.filter_map(|model| pick(&model.worker));
        match (fitting.next(), fitting.next(), name) {
            (Some(only), None, _) => Ok(only),
            (Some(_), ..) => Err(Refusal::bad(format!("there is more than one {kind}; name one in \"model\""))),
            (None, _, name) => {
                let called = name.map(|name| format!(" called '{name}'")).unwrap_or_default();
                Err(Refusal(StatusCode::NOT_FOUND, format!("there is no {kind}{called}; see /api/models")))
            }
        }
    }

    fn writer(&self, name: Option<&str>, prompt: &str) -> Result<&mpsc::Sender<Task>, Refusal> {
        Refusal::unless_within("the prompt's length", prompt.chars().count(), MOST_PROMPT_CHARACTERS)?;
        self.find(name, "language model", Worker::language)
    }
}

fn stopped<E>(_: E) -> Refusal {
    Refusal(StatusCode::INTERNAL_SERVER_ERROR, "the model has stopped working; see the server's messages".into())
}

async fn describe(State(app): Shared) -> Response {
    let limits = json!({
        "body_bytes": MOST_BODY_BYTES,
        "texts": MOST_TEXTS,
        "prompt_characters": MOST_PROMPT_CHARACTERS,
        "length": MOST_TOKENS,
        "count": MOST_LISTED,
        "queue": app.places,
    });
    let pending = app.places - app.queue.available_permits();
    Json(json!({"models": app.models, "limits": limits, "pending": pending})).into_response()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Predict {
    model: Option<String>,
    texts: Vec<String>,
}

#[derive(Serialize)]
struct Predictions<'a> {
    predictions: Vec<NamedPrediction<'a>>,
}

async fn predict(State(app): Shared, request: Request) -> Answer {
    let (Predict { model, texts }, place) = admit(&app.queue, request).await?;
    Refusal::unless_within("the number of texts", texts.len(), MOST_TEXTS)?;
    let ((jobs, labels), (reply, answer)) =
        (app.find(model.as_deref(), "classifier", Worker::classifier)?, oneshot::channel());
    jobs.send(Job { asked: texts, reply, _place: place }).map_err(stopped)?;
    let predictions = answer.await.map_err(stopped)??;
    Ok(Json(Predictions { predictions: predictions.iter().map(|each| each.named(labels)).collect() }).into_response())
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Generate {
    model: Option<String>,
    prompt: String,
    length: usize,
    temperature: f64,
    top_k: usize,
    top_p: f64,
    seed: u64,
    stream: bool,
}

impl Default for Generate {
    fn default() -> Self {
        let Sampling { temperature, top_k, top_p } = Sampling::default();
        Self { model: None, prompt: String::new(), length: 500, temperature, top_k, top_p, seed: 0, stream: false }
    }
}

async fn generate(State(app): Shared, request: Request) -> Answer {
    let (Generate { model, prompt, length, temperature, top_k, top_p, seed, stream }, place) =
        admit(&app.queue, request).await?;
    Refusal::unless_within("the length", length, MOST_TOKENS)?;
    let sampler = Sampler::new(Sampling { temperature, top_k, top_p }, seed)?;
    // The length bounds it, so a slow reader holds up nobody.
    let (pieces, mut written) = tokio::sync::mpsc::unbounded_channel();
    let tasks = app.writer(model.as_deref(), &prompt)?;
    tasks.send(Task::Generate(prompt, Generation { left: length, sampler, pieces, _place: place })).map_err(stopped)?;
    if stream {
        let line = |piece: Result<String>| {
            let line = piece.map_or_else(|error| json!({"error": error.to_string()}), |text| json!({"text": text}));
            Ok::<_, Infallible>(format!("{line}\n"))
        };
        let lines =
            futures_util::stream::poll_fn(move |context| written.poll_recv(context).map(|piece| piece.map(line)));
        return Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response());
    }
    let mut text = String::new();
    while let Some(piece) = written.recv().await {
        text += &piece?;
    }
    Ok(Json(json!({"text": text})).into_response())
}

fn usual_count() -> usize {
    10
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NextWords {
    model: Option<String>,
    #[serde(default)]
    prompt: String,
    #[serde(default = "usual_count")]
    count: usize,
}

async fn next_words(State(app): Shared, request: Request) -> Answer {
    let (NextWords { model, prompt, count }, place) = admit(&app.queue, request).await?;
    Refusal::unless_within("the count", count, MOST_LISTED)?;
    let (tasks, (reply, answer)) = (app.writer(model.as_deref(), &prompt)?, oneshot::channel());
    tasks.send(Task::Suggest(Job { asked: (prompt, count), reply, _place: place })).map_err(stopped)?;
    Ok(Json(json!({"suggestions": answer.await.map_err(stopped)??})).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Similar {
    model: Option<String>,
    word: String,
    #[serde(default = "usual_count")]
    count: usize,
}

async fn similar(State(app): Shared, request: Request) -> Answer {
    let (Similar { model, word, count }, place) = admit(&app.queue, request).await?;
    Refusal::unless_within("the count", count, MOST_LISTED)?;
    Refusal::unless_within("the word's length", word.chars().count(), MOST_PROMPT_CHARACTERS)?;
    let (jobs, (reply, answer)) = (app.find(model.as_deref(), "set of vectors", Worker::vectors)?, oneshot::channel());
    jobs.send(Job { asked: (word, count), reply, _place: place }).map_err(stopped)?;
    Ok(Json(json!({"neighbours": answer.await.map_err(stopped)??})).into_response())
}
