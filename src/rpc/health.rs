//! Asks a server on a TCP port for its health, as a container's gRPC probe does.

use std::net::TcpStream;
use std::os::fd::IntoRawFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::{TryFutureExt, TryStreamExt};
use grpcio::{CallOption, Client, MethodType};
use protobuf::Message;

use super::environment::channel_settings;
use super::protos::health::health_check_response::ServingStatus;
use super::protos::health::{CHECK, HealthCheckRequest, HealthCheckResponse};
use super::waiting::await_call;
use super::{CallError, decode};
use crate::base::threads::Cancel;

/// The caller connects, since the connection must begin in the network namespace of the caller's thread.
pub fn check_health(stream: TcpStream, service: &str, timeout: Duration) -> Result<()> {
    stream.set_nonblocking(true)?;
    let builder = channel_settings().default_authority("localhost");
    // SAFETY: the descriptor is a connected, non-blocking socket, and gRPC becomes its only owner.
    let client = Client::new(unsafe { builder.connect_from_fd("localhost", stream.into_raw_fd()) });
    let request =
        HealthCheckRequest { service: service.to_owned(), ..Default::default() }.write_to_bytes()?;
    let options = CallOption::default().timeout(timeout);
    let exchange = async {
        client.server_streaming(&CHECK.raw(MethodType::ServerStreaming), &request, options)?.try_next().await
    };
    let exchange = exchange.map_err(|error| CallError::new(CHECK.name(), Some(timeout), error));
    let reply = await_call(CHECK.name(), exchange, timeout, &Cancel::never(), || {})?;
    let reply: HealthCheckResponse = decode(&reply.context("the reply is empty")?)?;
    ensure!(reply.status == ServingStatus::SERVING.into(), "the status is {:?}", reply.status);
    Ok(())
}
