//! The two kinds of error that every subject shares. A subject's own kinds are in its `error.rs`.
//!
//! An error's text is a sentence for the user. Its type decides the rest: whether the work is tried again, and
//! which status the client gets.

/// What a user, a hook or a plugin has written is wrong. Trying again cannot help.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// The user is not allowed to do this.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Denied(pub String);
