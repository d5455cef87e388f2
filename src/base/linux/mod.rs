//! What the kernel knows about processes, mounts, users and access to files.

pub mod acl;
pub mod mount_table;
pub mod processes;
pub mod programs;
pub mod selinux;
pub mod users;
