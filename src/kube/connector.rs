//! TLS for the client's connections. ureq's own TLS accepts neither another server name nor another verifier.

use std::fmt;
use std::io::{Read, Write};
use std::sync::Arc;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use ureq::Error;
use ureq::http::Uri;
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport, TransportAdapter,
};

#[derive(Debug)]
pub struct TlsConnector {
    pub config: Arc<ClientConfig>,
    pub server: Uri,
    /// The name that the server's certificate must have, in place of its host. It does not apply to a proxy.
    pub server_name: Option<ServerName<'static>>,
}

struct TlsTransport {
    stream: StreamOwned<ClientConnection, TransportAdapter>,
    buffers: LazyBuffers,
}

impl TlsConnector {
    fn name_of(&self, peer: &Uri) -> Result<ServerName<'static>, Error> {
        match &self.server_name {
            Some(name) if peer.authority() == self.server.authority() => Ok(name.clone()),
            _ => {
                let host = peer.host().unwrap_or_default().trim_matches(['[', ']']);
                ServerName::try_from(host.to_owned()).map_err(|_| Error::Tls("its host is no valid name"))
            }
        }
    }
}

impl<Beneath: Transport> Connector<Beneath> for TlsConnector {
    type Out = Box<dyn Transport>;

    fn connect(
        &self,
        details: &ConnectionDetails,
        beneath: Option<Beneath>,
    ) -> Result<Option<Self::Out>, Error> {
        let beneath: Box<dyn Transport> = Box::new(beneath.ok_or(Error::ConnectionFailed)?);
        if !details.needs_tls() {
            return Ok(Some(beneath));
        }
        let mut socket = TransportAdapter::new(beneath, details.current_time.clone());
        socket.set_timeout(details.timeout);
        let mut session = ClientConnection::new(self.config.clone(), self.name_of(details.uri)?)
            .map_err(std::io::Error::other)?;
        session.complete_io(&mut socket)?;
        let buffers =
            LazyBuffers::new(details.config.input_buffer_size(), details.config.output_buffer_size());
        Ok(Some(Box::new(TlsTransport { stream: StreamOwned::new(session, socket), buffers })))
    }
}

impl Transport for TlsTransport {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, length: usize, timeout: NextTimeout) -> Result<(), Error> {
        self.stream.sock.set_timeout(timeout);
        Ok(self.stream.write_all(&self.buffers.output()[..length])?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.stream.sock.set_timeout(timeout);
        let length = self.stream.read(self.buffers.input_append_buf())?;
        self.buffers.input_appended(length);
        Ok(length > 0)
    }

    fn is_open(&mut self) -> bool {
        self.stream.sock.get_mut().is_open()
    }

    fn is_tls(&self) -> bool {
        true
    }
}

impl fmt::Debug for TlsTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TlsTransport")
    }
}
