//! Why a request to the API server has failed, in words for an operator.

use serde_json::Value;

use super::{Api, ApiPath};
use crate::base::text::clipped;
use crate::base::threads::TaskFailed;
use crate::rpc::Failure;

const BAD_REQUEST: u16 = 400;
pub const UNAUTHORIZED: u16 = 401;
const FORBIDDEN: u16 = 403;
pub const NOT_FOUND: u16 = 404;
pub const CONFLICT: u16 = 409;
pub const GONE: u16 = 410;
pub const TOO_LARGE: u16 = 413;
pub const INVALID: u16 = 422;
pub const TOO_MANY_REQUESTS: u16 = 429;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    /// The HTTP status. Unset if the server gave no answer.
    pub code: Option<u16>,
    pub message: String,
}

impl ApiError {
    pub fn unanswered(message: impl ToString) -> Self {
        Self { code: None, message: message.to_string() }
    }

    pub fn is(&self, code: u16) -> bool {
        self.code == Some(code)
    }

    /// Turns the result of a pool's task into the result of its request.
    pub fn flatten<T>(report: Result<Result<T, Self>, TaskFailed>) -> Result<T, Self> {
        report.unwrap_or_else(|cause| Err(Self::unanswered(cause)))
    }

    /// Whether any other request would have failed too.
    pub fn is_outage(&self) -> bool {
        self.code.is_none_or(|code| matches!(code, UNAUTHORIZED | TOO_MANY_REQUESTS | 502..))
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        if error.is(BAD_REQUEST) || error.is(INVALID) { Self::lasting(error) } else { Self::postponed(error) }
    }
}

/// Why this daemon may not act for its Node.
#[derive(Debug, thiserror::Error)]
pub enum NotJoined {
    #[error("this machine is still joining the cluster; try again in a moment")]
    Joining,
    #[error("this machine has not joined the cluster: {0}")]
    Barred(String),
}

pub fn refusal(api: &Api, code: u16, path: &ApiPath, status: &Value) -> ApiError {
    let cause = status["message"].as_str().map_or_else(|| format!("HTTP status {code}"), clipped);
    let message = match code {
        UNAUTHORIZED => format!(
            "the API server does not accept our credentials ({cause}); put a token or a certificate that is valid \
             for this cluster in --kubeconfig"
        ),
        FORBIDDEN if cause.contains("\"system:anonymous\"") => {
            "the API server takes us for nobody; put a token or a client certificate in --kubeconfig"
                .to_owned()
        }
        FORBIDDEN if api.is_for_hooks && cause.contains("forbidden: User") => {
            format!("{cause}; bind a role that allows it to that user")
        }
        400..TOO_MANY_REQUESTS if api.is_for_hooks => {
            format!("the API server refuses a request for {path}: {cause}; check what the hook asks for")
        }
        _ if api.is_for_command => cause,
        BAD_REQUEST | INVALID => {
            format!("the API server refuses a request for {path}: {cause}; correct that")
        }
        _ if api.is_built_in() => cause,
        FORBIDDEN => format!(
            "{cause}; apply /usr/share/nodeplug/rbac.yaml, and check that its roles are bound to that user"
        ),
        _ => format!("the API server fails a request for {path}: {cause}; check its log"),
    };
    ApiError { code: Some(code), message }
}

pub fn unreachable(server: &str, cause: impl ToString) -> ApiError {
    let cause = cause.to_string();
    let advice = match cause.to_lowercase() {
        it if it.contains("unknownissuer") => "put this cluster's own certificate-authority in --kubeconfig",
        it if it.contains("not valid for name") => {
            "put one of those names in --kubeconfig, as the server or as its tls-server-name"
        }
        it if it.contains("causedasendentity") => {
            "its certificate says CA:TRUE; add that very certificate to certificate-authority, or issue one with CA:FALSE"
        }
        it if it.contains("unsupportedcertversion") => {
            "its certificate is X.509 version 1; issue one with a subjectAltName"
        }
        it if it.contains("badsignature") => {
            "check certificate-authority in --kubeconfig, and that no RSA key has fewer than 2048 bits"
        }
        it if it.contains("certificate") => {
            "check the certificates in --kubeconfig, and this machine's clock"
        }
        _ => "check that it runs, and the network",
    };
    let cause = clipped(cause.trim_start_matches("io: "));
    ApiError::unanswered(format!("cannot reach the API server at {server}: {cause}; {advice}"))
}
