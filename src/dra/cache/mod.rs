//! The copies of the server's DRA objects, from which the allocator is fed. No I/O, clock or channel is used here.

mod claims;
mod feed;
mod progress;
#[cfg(test)]
mod tests;
mod watched;

pub use claims::KnownClaims;
pub use feed::{Edit, Feed, Stamped};
pub use progress::{FreshList, Verdict, version_from};
pub use watched::WatchedClaim;
