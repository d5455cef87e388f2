//! The queues in which owners keep their work. They read no clock, so a core can hold them.

mod serial;
mod work;

pub use serial::SerialQueue;
pub use work::{Fault, WorkQueue};
