//! Lets only callers that have a token read the metrics.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;
use tessera_api::names::{METRICS_HEADER, METRICS_SECRET};

fn has_token(headers: &HeaderMap, token: &[u8]) -> bool {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    let given = headers.get(METRICS_HEADER).map(|value| value.as_bytes()).or(bearer);
    !token.is_empty() && given.is_some_and(|given| given.ct_eq(token).into())
}

/// The file is read for each request, so that a new token needs no restart.
async fn check(State(file): State<Arc<Path>>, request: Request, next: Next) -> Response {
    match std::fs::read(&file) {
        Ok(token) if has_token(request.headers(), token.trim_ascii()) => next.run(request).await,
        Ok(_) => {
            let advice = format!("send the token of the Secret {METRICS_SECRET} as a bearer token\n");
            (StatusCode::UNAUTHORIZED, advice).into_response()
        }
        Err(error) => {
            tracing::warn!("reading {}: {error}", file.display());
            (StatusCode::SERVICE_UNAVAILABLE, "the token cannot be read; see this pod's log\n").into_response()
        }
    }
}

/// `router`, for callers that send what `token_file` holds. With no file it is for everyone.
pub fn guarded(router: Router, token_file: Option<PathBuf>) -> Router {
    match token_file {
        Some(file) => router.layer(from_fn_with_state(Arc::from(file), check)),
        None => router,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_token_itself_passes() {
        for (name, value, token, passes) in [
            ("authorization", "Bearer abc", "abc", true),
            (METRICS_HEADER, "abc", "abc", true),
            ("authorization", "abc", "abc", false),
            ("authorization", "Bearer ab", "abc", false),
            (METRICS_HEADER, "", "", false),
            ("accept", "abc", "abc", false),
        ] {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            assert_eq!(has_token(&headers, token.as_bytes()), passes, "{name}: {value}");
        }
    }
}
