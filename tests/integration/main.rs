//! Drives the `nodeplug` binary and library through real processes, sockets and files.

mod bad_plugins;
mod commands;
mod devices;
mod discovery;
mod drivers;
mod flag_file;
mod handshake;
mod library;
mod life_cycle;
mod register_call;
mod share;
mod support;
mod wire;
