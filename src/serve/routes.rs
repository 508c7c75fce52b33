//! The server's endpoints.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::{Path, Request, State, rejection::PathRejection};
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use bytesize::ByteSize;
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::access::{self, ApiKey};
use super::capacity::{Capacity, Reservation};
use super::connections::CLIENT_TIMEOUT;
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::response::{Prepared, respond};
use super::worker::WorkerHandle;
use super::{chat, completions};
use crate::generate::ServedModel;

const HEALTH: &str = "/health";

/// How long the body of a refused request is read and dropped. A socket that closes with unread
/// input is reset, and its client may then miss the response.
const DISCARD_TIME: Duration = Duration::from_secs(2);

/// What the endpoints share.
pub struct Server {
    pub models: Vec<Arc<ServedModel>>,
    pub worker: WorkerHandle,
    pub capacity: Capacity,
    /// The threads that are free to parse, tokenise and decode images.
    pub preparers: Arc<Semaphore>,
    pub max_body_bytes: usize,
    pub key: Option<ApiKey>,
    /// The value of `--host`.
    pub host: String,
    /// When the server started, in seconds since 1970.
    pub started: i64,
}

type Shared = State<Arc<Server>>;
type Prepare = fn(Fields, &ServedModel, &mut Reservation) -> ApiResult<Prepared>;

pub fn router(server: Server) -> Router {
    let server = Arc::new(server);
    let generating =
        |prepare: Prepare| post(move |server, request| generate(server, request, prepare));
    Router::new()
        .route(HEALTH, get(health))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(show_model))
        .route("/v1/chat/completions", generating(chat::prepare))
        .route("/v1/completions", generating(completions::prepare))
        .fallback(not_found)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(server.clone(), guard))
        .with_state(server)
}

async fn guard(State(server): Shared, request: Request, next: Next) -> Response {
    // A health probe has no key.
    let is_probe = server.key.is_some() && request.uri().path() == HEALTH;
    match access::check(server.key.as_ref(), &server.host, request.headers()) {
        Err(error) if !is_probe => refuse(request.into_body().into_data_stream(), error).await,
        _ => next.run(request).await,
    }
}

async fn refuse(mut body: BodyDataStream, error: ApiError) -> Response {
    let discard = async { while let Some(Ok(_)) = body.next().await {} };
    let _ = timeout(DISCARD_TIME, discard).await;
    error.into_response()
}

async fn not_found(uri: Uri, body: Body) -> Response {
    let message = format!(
        "there is no {:.100}; the endpoints are /v1/models, /v1/chat/completions and /v1/completions",
        uri.path()
    );
    let error = ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message);
    refuse(body.into_data_stream(), error).await
}

async fn wrong_method(method: Method, uri: Uri, body: Body) -> Response {
    let message = format!("{} does not take {method}", uri.path());
    let error = ApiError::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "method_not_allowed",
        message,
    );
    refuse(body.into_data_stream(), error).await
}

async fn health(State(server): Shared) -> Json<Value> {
    Json(json!({"status": "ok", "sequences": server.capacity.sequences_in_use()}))
}

async fn list_models(State(server): Shared) -> Json<Value> {
    let models = Vec::from_iter(server.models.iter().map(|model| server.describe(model)));
    Json(json!({"object": "list", "data": models}))
}

async fn show_model(
    State(server): Shared,
    name: Result<Path<String>, PathRejection>,
) -> ApiResult<Json<Value>> {
    let index = server.find_model(Some(&name.map_err(ApiError::bad_request)?))?;
    Ok(Json(server.describe(&server.models[index])))
}

async fn generate(
    State(server): Shared,
    request: Request,
    prepare: Prepare,
) -> ApiResult<Response> {
    let (head, body) = request.into_parts();
    let mut body = body.into_data_stream();
    let received = async {
        access::require_json(&head.headers)?;
        server.receive(&mut body).await
    };
    let (bytes, mut reservation) = match received.await {
        Ok(received) => received,
        Err(error) => return Ok(refuse(body, error).await),
    };

    // The permit and the reservation go with the task, which runs to its end even if the client leaves.
    let permit = server.preparers.clone().acquire_owned().await;
    let shared = server.clone();
    let task = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        let mut fields = Fields::parse(&bytes)?;
        let index = shared.find_model(fields.optional::<String>("model")?.as_deref())?;
        let model = shared.models[index].clone();
        let mut prepared = prepare(fields, &model, &mut reservation)?;
        prepared.requests.iter_mut().for_each(|it| it.model = index);
        Ok((prepared, model, reservation))
    });
    let (prepared, model, reservation) = task.await.map_err(ApiError::internal)??;
    respond(prepared, model, reservation, &server.worker).await
}

impl Server {
    /// Admits a request, and reads its body.
    async fn receive(&self, body: &mut BodyDataStream) -> ApiResult<(Vec<u8>, Reservation)> {
        let check_size = |size: usize| {
            let limit = ByteSize(self.max_body_bytes as u64);
            (size <= self.max_body_bytes).then_some(()).ok_or_else(|| {
                let message = format!(
                    "the body is over the limit of {limit}; send less, or raise --max-body-size"
                );
                ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
            })
        };
        check_size(HttpBody::size_hint(body).lower() as usize)?;
        let (mut bytes, mut reservation) = (Vec::new(), self.capacity.admit()?);
        let read = async {
            while let Some(chunk) = body.next().await {
                let chunk = chunk.map_err(ApiError::bad_request)?;
                check_size(bytes.len() + chunk.len())?;
                reservation.add_bytes(chunk.len())?;
                bytes.extend_from_slice(&chunk);
            }
            Ok(())
        };
        timeout(CLIENT_TIMEOUT, read).await.unwrap_or_else(|_| {
            let message = format!("the body took over {CLIENT_TIMEOUT:?} to arrive");
            Err(ApiError::new(
                StatusCode::REQUEST_TIMEOUT,
                "timeout",
                message,
            ))
        })?;
        Ok((bytes, reservation))
    }

    /// The index of the model with this name. A server with one model needs no name.
    fn find_model(&self, name: Option<&str>) -> ApiResult<usize> {
        let names = Vec::from_iter(self.models.iter().map(|model| model.name.as_str()));
        let choices = || format!("this server has {}", names.join(", "));
        match name {
            None if names.len() == 1 => Ok(0),
            None => Err(ApiError::invalid(
                "model",
                format!("is missing; {}", choices()),
            )),
            Some(name) => names.iter().position(|it| *it == name).ok_or_else(|| {
                let message = format!("the model `{name:.200}` does not exist; {}", choices());
                ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).about("model")
            }),
        }
    }

    fn describe(&self, model: &ServedModel) -> Value {
        json!({
            "id": model.name,
            "object": "model",
            "created": self.started,
            "owned_by": "ft",
            "max_model_len": model.context(),
        })
    }
}
