//! Plays Docker or Podman towards the volume driver.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::{Host, PATIENCE};

pub struct Engine {
    socket: PathBuf,
    headers: &'static str,
}

impl Host {
    /// It has the volume driver on, and is not started.
    pub fn for_engines(flags: &[&str]) -> Self {
        let host = Self::stopped(&[]);
        let socket = format!("--volume-driver-socket={}", host.scratch("plugins/nodeplug.sock").display());
        host.set_flags(&[&[&*socket], flags].concat());
        host
    }

    pub fn docker(&self) -> Engine {
        let headers = "Host: plugin.moby.localhost\r\nAccept: application/vnd.docker.plugins.v1.2+json";
        Engine { socket: self.scratch("plugins/nodeplug.sock"), headers }
    }

    pub fn podman(&self) -> Engine {
        Engine {
            headers: "Host: plugin\r\nContent-Type: application/vnd.docker.plugins.v1.1+json",
            ..self.docker()
        }
    }
}

impl Engine {
    /// Returns the reply, or the error that it holds.
    pub fn send(&self, method: &str, body: &str) -> Result<Value, String> {
        let mut stream = UnixStream::connect(&self.socket).map_err(|cause| format!("no answer: {cause}"))?;
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let length = body.len();
        let request =
            format!("POST /{method} HTTP/1.1\r\n{}\r\nContent-Length: {length}\r\n\r\n{body}", self.headers);
        // The driver need not read all of a request that it refuses, and the connection is then reset.
        let _ = stream.write_all(request.as_bytes());
        let mut response = Vec::new();
        let _ = stream.read_to_end(&mut response);
        let response = String::from_utf8(response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").ok_or("no answer")?;
        let reply: Value = serde_json::from_str(body).unwrap();
        if head.starts_with("HTTP/1.1 200") {
            Ok(reply)
        } else {
            Err(reply["Err"].as_str().unwrap().to_owned())
        }
    }

    pub fn call(&self, verb: &str, name: &str, id: &str) -> Result<Value, String> {
        self.send(&format!("VolumeDriver.{verb}"), &json!({ "Name": name, "ID": id }).to_string())
    }

    pub fn create(&self, name: &str, options: Value) -> Result<Value, String> {
        self.send("VolumeDriver.Create", &json!({ "Name": name, "Opts": options }).to_string())
    }

    #[track_caller]
    pub fn mount(&self, name: &str, id: &str) -> PathBuf {
        self.call("Mount", name, id).unwrap()["Mountpoint"].as_str().unwrap().into()
    }

    pub fn names(&self) -> Vec<String> {
        let list = self.send("VolumeDriver.List", "").unwrap();
        list["Volumes"].as_array().unwrap().iter().map(|it| it["Name"].as_str().unwrap().to_owned()).collect()
    }
}
