//! Drives the `nodeplug` binary and library through real processes, sockets and files.

mod bad_plugins;
mod cdi;
mod commands;
mod containers;
mod contention;
mod devices;
mod discovery;
mod drivers;
mod flag_file;
mod grants;
mod handshake;
mod library;
mod life_cycle;
mod metrics;
mod register_call;
mod reload;
mod run;
mod service;
mod share;
mod standing;
mod store;
mod support;
mod waiting;
mod wire;
