//! What the specimen does only in an install's container.

use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::{env, fs, io, thread};

use nodeplug::rpc::protos::health::health_check_response::ServingStatus;
use nodeplug::rpc::protos::health::{CHECK, HealthCheckResponse};
use nodeplug::rpc::{Server, Service};
use nodeplug::threads::Pool;

use super::client::ApiClient;

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Finds the API as client-go does in a pod.
pub fn api() -> ApiClient {
    let [host, port] = ["HOST", "PORT"].map(|part| env::var(format!("KUBERNETES_SERVICE_{part}")).unwrap());
    let read = |name| fs::read_to_string(Path::new(ACCOUNT).join(name)).unwrap();
    ApiClient::new(&format!("https://{host}:{port}"), read("ca.crt").as_bytes(), &read("token"))
}

/// Serves gRPC's health check on the port. A service is healthy unless the file `/unwell-SERVICE` exists.
pub fn serve_health(port: &str, pool: &Pool) -> Server {
    const SOCKET: &str = "/health.sock";
    let listener = TcpListener::bind(format!("0.0.0.0:{port}")).unwrap();
    // Our server takes only Unix sockets.
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = UnixStream::connect(SOCKET).unwrap();
            let (mut from_client, mut to_server) = (client.try_clone().unwrap(), server.try_clone().unwrap());
            thread::spawn(move || io::copy(&mut from_client, &mut to_server));
            thread::spawn(move || io::copy(&mut &server, &mut &client));
        }
    });
    let service = Service::new(pool).unary(&CHECK, |request| {
        let is_unwell = Path::new(&format!("/unwell-{}", request.service)).exists();
        let status = if is_unwell { ServingStatus::NOT_SERVING } else { ServingStatus::SERVING };
        Ok(HealthCheckResponse { status: status.into(), ..Default::default() })
    });
    service.serve(SOCKET.as_ref(), 0o700).unwrap()
}
