//! What every other folder builds on: threads, HTTP, YAML, text, files and facts about Linux.

pub mod error;
pub mod files;
pub mod holds;
pub mod http;
pub mod installs;
pub mod layout;
pub mod linux;
pub mod queues;
pub mod secrets;
#[cfg(test)]
pub mod testing;
pub mod text;
#[doc(hidden)]
pub mod threads;
pub mod timed;
pub mod timestamp;
pub mod yaml;
