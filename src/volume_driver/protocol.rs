//! Docker's protocol for volume plugins, which Podman speaks too: JSON in HTTP POSTs over a Unix socket.

use std::collections::BTreeMap;
use std::io::{self, BufReader};
use std::os::unix::net::UnixStream;

use serde::Deserialize;
use serde_json::{Value, json};

use super::core::Engine;
use super::error::Refusal;
use super::{Volume, VolumeDriver};
use crate::base::http::{BodyError, LONGEST_REQUEST, Request, Response};
use crate::base::linux::users::is_admin;
use crate::base::text::{clipped, printable};
use crate::kube::{Size, text};
use crate::rpc::Caller;

const MAX_BODY_BYTES: usize = 64 << 10;
const MAX_ID_BYTES: usize = 256;
const CONTENT_TYPE: &str = "application/vnd.docker.plugins.v1.1+json";
/// Podman takes any answer with the status 200 for a success.
const FAILED: &str = "500 Internal Server Error";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Arguments {
    name: String,
    #[serde(rename = "ID")]
    id: String,
    opts: Option<BTreeMap<String, String>>,
}

/// Answers one request.
pub fn serve(driver: &VolumeDriver, stream: &UnixStream) -> io::Result<()> {
    stream.set_read_timeout(Some(LONGEST_REQUEST))?;
    stream.set_write_timeout(Some(LONGEST_REQUEST))?;
    let caller = Caller::of_stream(stream.try_clone()?)?;
    let mut client = BufReader::new(stream);
    let response = match Request::read(&mut client) {
        Ok(request) => {
            match read_arguments(&request, &mut client).and_then(|it| answer(driver, &request, it, caller)) {
                Ok(reply) => in_json(Response::OK, &reply),
                // Docker asks again after a connection that is closed without an answer.
                Err(Refusal::CannotTell(cause)) if engine_of(&request) == Engine::Docker => {
                    return Err(io::Error::other(cause));
                }
                Err(refusal) => in_json(FAILED, &json!({ "Err": printable(&refusal.to_string()) })),
            }
        }
        Err(response) => response,
    };
    response.write(stream, "Connection: close\r\n", true)
}

fn in_json(status: &'static str, reply: &Value) -> Response {
    Response { status, content_type: CONTENT_TYPE, body: reply.to_string().into() }
}

fn read_arguments(request: &Request, client: &mut BufReader<&UnixStream>) -> Result<Arguments, Refusal> {
    let invalid =
        |cause: String| Refusal::Failed(format!("cannot read the request: {}; try again", clipped(&cause)));
    let body = request.read_body(client, MAX_BODY_BYTES).map_err(|cause| match cause {
        BodyError::TooLarge => Refusal::Failed(format!(
            "the request is larger than {} KiB; shorten the volume's options",
            MAX_BODY_BYTES >> 10
        )),
        BodyError::Incomplete => invalid(cause.to_string()),
    })?;
    if body.is_empty() {
        return Ok(Arguments::default());
    }
    let arguments: Option<Arguments> =
        serde_json::from_slice(&body).map_err(|cause| invalid(cause.to_string()))?;
    let arguments = arguments.unwrap_or_default();
    if arguments.id.len() > MAX_ID_BYTES {
        return Err(invalid(format!("its ID is longer than {MAX_ID_BYTES} bytes")));
    }
    Ok(arguments)
}

/// Podman names itself only by this host.
fn engine_of(request: &Request) -> Engine {
    let is_podman = request.has_header("host", "plugin") && request.header("accept").is_none();
    if is_podman { Engine::Podman } else { Engine::Docker }
}

fn answer(
    driver: &VolumeDriver,
    request: &Request,
    arguments: Arguments,
    caller: Caller,
) -> Result<Value, Refusal> {
    if !is_admin(caller.peer.uid) {
        let error = "only root and the daemon's user may use the volume driver; ask for the claim with volume= in the \
                     container's annotation";
        return Err(Refusal::Failed(error.to_owned()));
    }
    let Arguments { name, id, opts } = arguments;
    let engine = engine_of(request);
    Ok(match request.path.as_str() {
        "/Plugin.Activate" => json!({ "Implements": ["VolumeDriver"] }),
        "/VolumeDriver.Capabilities" => json!({ "Capabilities": { "Scope": "local" } }),
        "/VolumeDriver.List" => json!({ "Volumes": Vec::from_iter(driver.list()?.iter().map(describe)) }),
        // When Docker repeats a request, it may leave the body out.
        _ if name.is_empty() => {
            return Err(Refusal::CannotTell("the request names no volume; try again".to_owned()));
        }
        "/VolumeDriver.Get" => json!({ "Volume": describe(&driver.get(&name)?) }),
        "/VolumeDriver.Path" => json!({ "Mountpoint": driver.get(&name)?.path.unwrap_or_default() }),
        "/VolumeDriver.Create" => {
            driver.create(&name, opts.unwrap_or_default(), engine, caller).map(|()| json!({}))?
        }
        "/VolumeDriver.Remove" => driver.remove(&name, engine).map(|()| json!({}))?,
        "/VolumeDriver.Mount" => json!({ "Mountpoint": driver.mount(&name, id, engine, caller)? }),
        "/VolumeDriver.Unmount" => {
            driver.unmount(&name, id);
            json!({})
        }
        other => return Err(Refusal::Failed(format!("{} is no call of a volume driver", clipped(other)))),
    })
}

fn describe(Volume { name, claim, path }: &Volume) -> Value {
    let mut volume = json!({ "Name": name, "Mountpoint": path.as_deref().unwrap_or_default() });
    let Some(claim) = claim else { return volume };
    // Docker cannot decode an empty time.
    if let Some(created) = &claim.0.metadata.creation_timestamp {
        volume["CreatedAt"] = json!(created);
    }
    volume["Status"] = json!({
        "claim": claim.key().label(),
        "class": claim.class().unwrap_or_default(),
        "phase": if claim.is_bound() { "Bound" } else { "Pending" },
        "size": Size::written(claim.capacity()).or(Size::written(claim.requests())),
    });
    if let Some(condition) = claim.condition() {
        volume["Status"]["message"] = text(&condition.message).into();
    }
    volume
}
