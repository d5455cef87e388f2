//! How a grant reaches what runs with it.
//!
//! A container gets it through a spec in `cdi`, which its engine reads or `oci` applies. A job gets it through the cgroup and device filter in `jobs`.
//! `device_files` knows which files lie behind the plugins' device IDs, and keeps each job's filter current.

pub mod cdi;
pub mod device_files;
pub mod jobs;
pub mod oci;
