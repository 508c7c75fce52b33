//! Decides who may use the server.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use axum::http::{HeaderMap, StatusCode, header, uri::Authority};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use super::error::{ApiError, ApiResult};

/// The environment variable that holds the API key.
pub const KEY_VARIABLE: &str = "FT_API_KEY";

/// The hash of an API key. The key itself is not kept, and hashes of one length are compared in
/// constant time.
#[derive(Clone, Serialize, Deserialize)]
pub struct ApiKey([u8; 32]);

impl ApiKey {
    pub fn new(key: &str) -> Result<Self> {
        ensure!(
            !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()),
            "the API key is empty, or has a character that is not visible ASCII: correct --api-key \
             or {KEY_VARIABLE}"
        );
        Ok(Self(blake3::hash(key.as_bytes()).into()))
    }

    fn accepts(&self, given: &str) -> bool {
        (self.0.ct_eq(blake3::hash(given.as_bytes()).as_bytes())).into()
    }
}

/// Checks a request's API key. A server without one checks that the request is addressed to
/// loopback, since a web page can point a name of its own at 127.0.0.1 (DNS rebinding).
pub fn check(key: Option<&ApiKey>, own_host: &str, headers: &HeaderMap) -> ApiResult<()> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let Some(key) = key else {
        let authority = text(header::HOST).and_then(|host| host.parse::<Authority>().ok());
        if authority.is_some_and(|it| is_loopback(it.host()) || it.host() == own_host) {
            return Ok(());
        }
        let message = format!(
            "without an API key, this server answers only under the name localhost or a loopback \
             address; start it with {KEY_VARIABLE} set to reach it under another"
        );
        return Err(ApiError::new(
            StatusCode::FORBIDDEN,
            "invalid_host",
            message,
        ));
    };
    match text(header::AUTHORIZATION).and_then(|value| value.split_once(' ')) {
        Some((scheme, given))
            if scheme.eq_ignore_ascii_case("bearer") && key.accepts(given.trim()) =>
        {
            Ok(())
        }
        _ => Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            "invalid_api_key",
            "the API key is missing or wrong; send the header `Authorization: Bearer KEY`",
        )),
    }
}

fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|it| it.is_loopback())
}

/// Requires the content type of JSON. A browser sends that from another site's page only if the
/// server allows it through CORS, which this one never does.
pub fn require_json(headers: &HeaderMap) -> ApiResult<()> {
    let value = headers.get(header::CONTENT_TYPE);
    let kind = value.and_then(|value| value.to_str().ok()?.split(';').next());
    match kind.is_some_and(|kind| kind.trim().eq_ignore_ascii_case("application/json")) {
        true => Ok(()),
        false => Err(ApiError::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "unsupported_media_type",
            "send the header `Content-Type: application/json`",
        )),
    }
}
