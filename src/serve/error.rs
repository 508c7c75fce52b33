//! Errors in the form of OpenAI's API.

use std::fmt::Display;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use ft_data::PromptTooLong;

/// The most characters in a message, which may quote the request.
const MAX_MESSAGE: usize = 1000;

pub type ApiResult<T> = Result<T, ApiError>;

/// A refusal or a failure, as a client sees it.
#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    /// The field of the request that is at fault.
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self {
            status,
            message: format!("{:.MAX_MESSAGE$}", message.to_string()),
            param: None,
            code: Some(code),
        }
    }

    /// A request that is wrong as a whole.
    pub fn bad_request(message: impl Display) -> Self {
        Self {
            code: None,
            ..Self::new(StatusCode::BAD_REQUEST, "", message)
        }
    }

    /// A field with a wrong value. `fault` completes a sentence that starts with the field's name.
    pub fn invalid(param: &str, fault: impl Display) -> Self {
        let message = format!("`{param:.100}` {fault}");
        Self::new(StatusCode::BAD_REQUEST, "invalid_value", message).about(param)
    }

    /// A field that asks for something that this server does not do.
    pub fn unsupported(param: &str, fault: impl Display) -> Self {
        Self {
            code: Some("unsupported_parameter"),
            ..Self::invalid(param, fault)
        }
    }

    pub fn context_length(param: &str, message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message).about(param)
    }

    /// A prompt that the tokenizer or the chat template has refused.
    pub fn of_prompt(param: &str, error: anyhow::Error) -> Self {
        match error.is::<PromptTooLong>() {
            true => Self::context_length(param, error),
            false => Self::bad_request(format!("{error:#}")).about(param),
        }
    }

    /// The engine has stopped, or has dropped a request whose client fell too far behind.
    pub fn interrupted() -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "interrupted",
            "the answer was interrupted, because the server is stopping or the response was read \
             too slowly",
        )
    }

    pub fn internal(cause: impl Display) -> Self {
        log::warn!("a request failed: {cause}");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "server_error", cause)
    }

    pub fn about(self, param: &str) -> Self {
        Self {
            param: Some(format!("{param:.100}")),
            ..self
        }
    }

    /// The body of the response, or the last event of a stream.
    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let (name, value) = match self.status {
            StatusCode::TOO_MANY_REQUESTS => (header::RETRY_AFTER, "1"),
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            _ => return response,
        };
        (response.headers_mut()).insert(name, HeaderValue::from_static(value));
        response
    }
}
