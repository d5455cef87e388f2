//! What there is to allocate: the devices in the slices, their taints, and what resource claims hold of them.

pub mod capacity;
pub mod holdings;
pub mod inventory;
pub mod pools;
pub mod slice;
pub mod taints;
pub mod unusable;
pub mod verdicts;
