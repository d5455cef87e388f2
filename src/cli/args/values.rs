//! Reads the values of flags.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use clap::builder::{PathBufValueParser, PossibleValue, PossibleValuesParser, TypedValueParser};
use glob::Pattern;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use rustix::process::Gid;

use super::hooks::Variable;
use crate::base::error::Invalid;
use crate::base::text::{check_name, is_dns_name, is_plain_name};
use crate::base::timestamp::{Timestamp, parse_duration};
use crate::dra::ClaimKey;
use crate::grants::{LONGEST_TIME, check_grant_name, parse_group};
use crate::kube::is_valid_label;
use crate::plugins::devices::check_resource_name;
use crate::storage::objects::{Key, Kind};
use crate::workloads::cdi::grant_behind;

pub fn absolute_path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(std::path::absolute)
}

pub fn socket_or_off(text: &str) -> Result<Option<PathBuf>, Invalid> {
    match text {
        "off" => Ok(None),
        _ if text.starts_with('/') && !text.ends_with('/') => Ok(Some(text.into())),
        _ => Err(Invalid("write the absolute path of a socket, or off".into())),
    }
}

pub fn duration_or_zero(text: &str) -> Result<Duration, Invalid> {
    duration_up_to(text, Duration::from_secs(24 * 3600), "24h")
}

fn duration_up_to(text: &str, longest: Duration, in_words: &str) -> Result<Duration, Invalid> {
    let duration =
        parse_duration(text).map_err(|cause| Invalid(format!("{cause}; write it like 500ms, 10s or 2m")))?;
    if duration > longest {
        return Err(Invalid(format!("the longest allowed is {in_words}")));
    }
    Ok(duration)
}

/// Reads a time so long ago, a local date with or without a time of day, or a time with its offset. As with
/// journalctl, `today` and `yesterday` stand for the start of that day.
pub fn past_time(text: &str) -> Result<Timestamp, Invalid> {
    let text = text.trim();
    let ago = || SystemTime::now().checked_sub(parse_duration(text.trim_end_matches("ago")).ok()?);
    let exact = || text.parse::<jiff::Timestamp>().ok().map(SystemTime::from);
    let local = || Some(local_time(text)?.to_zoned(TimeZone::system()).ok()?.into());
    let time = ago().or_else(exact).or_else(local).map(Timestamp::from);
    time.ok_or_else(|| Invalid("write it like 24h, 7d, today, 2026-03-01 or \"2026-03-01 08:00\"".into()))
}

fn local_time(text: &str) -> Option<DateTime> {
    let today = jiff::Zoned::now().date();
    match text {
        "today" => Some(today.into()),
        "yesterday" => today.yesterday().ok().map(DateTime::from),
        _ => text.parse().ok(),
    }
}

pub fn duration(text: &str) -> Result<Duration, Invalid> {
    let duration = duration_or_zero(text)?;
    if duration < Duration::from_millis(10) {
        return Err(Invalid("the shortest allowed is 10ms".into()));
    }
    Ok(duration)
}

pub fn log_level() -> impl TypedValueParser<Value = log::LevelFilter> {
    PossibleValuesParser::new(["off", "error", "warn", "info", "debug", "trace"]).try_map(|name| name.parse())
}

pub fn resource_name(text: &str) -> Result<String, Invalid> {
    check_resource_name(text).map(|()| text.to_owned())
}

/// Reads `RESOURCE=N`.
pub fn expectation(text: &str) -> Result<(String, usize), Invalid> {
    let parts =
        text.split_once('=').and_then(|(resource, count)| Some((resource, count.trim().parse().ok()?)));
    let (resource, count) =
        parts.ok_or_else(|| Invalid("write a resource and a number, such as example.com/gpu=2".into()))?;
    Ok((resource_name(resource.trim())?, count))
}

pub fn resource_claim(text: &str) -> Result<String, Invalid> {
    ClaimKey::parse(text).map(|claim| claim.to_string())
}

pub fn device_glob(text: &str) -> Result<Pattern, Invalid> {
    if !text.starts_with('/') {
        return Err(Invalid("use an absolute path, such as /dev/fuse".into()));
    }
    Pattern::new(text).map_err(|cause| Invalid(cause.to_string()))
}

/// The CDI name that `acquire` printed will do too.
pub fn grant_name(text: &str) -> Result<String, Invalid> {
    let name = grant_behind(text).unwrap_or(text);
    check_grant_name(name).map(|()| name.to_owned())
}

/// A bare `--wait` takes the next word for its value.
pub fn time_to_wait(text: &str) -> Result<Duration, Invalid> {
    let is_word = text.starts_with(char::is_alphabetic);
    let advice = if is_word { ". If that is the grant's name, put it before --wait" } else { "" };
    duration_up_to(text, LONGEST_TIME, "365d").map_err(|Invalid(error)| Invalid(error + advice))
}

pub fn group(text: &str) -> Result<Gid, Invalid> {
    parse_group(text).map(Gid::from_raw)
}

/// Looks no name up, so that the daemon starts without a network.
pub fn listen_address(text: &str) -> Result<Option<SocketAddr>, Invalid> {
    let numeric = match text.rsplit_once(':') {
        None if text == "off" || text.is_empty() => return Ok(None),
        Some(("", port)) => format!("0.0.0.0:{port}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        _ => text.to_owned(),
    };
    numeric.parse().map(Some).map_err(|_| {
        let advice = "write an IP address and a port, such as 127.0.0.1:9748, [::1]:9748 or :9748 for every IPv4 address; or off";
Invalid(advice.to_owned())
    })
}

pub fn loopback_address(text: &str) -> Result<Option<SocketAddr>, Invalid> {
    match listen_address(text) {
        Ok(address) if address.is_none_or(|address| address.ip().is_loopback()) => Ok(address),
        _ => Err(Invalid(
            "write a loopback address and a port, such as 127.0.0.1:6443 or [::1]:0; or off".to_owned(),
        )),
    }
}

/// Reads `KEY=VALUE,KEY=VALUE`.
pub fn labels(text: &str) -> Result<BTreeMap<String, String>, Invalid> {
    let label = |pair: &str| {
        let (key, value) = pair.split_once('=').map(|(key, value)| (key.trim(), value.trim()))?;
        is_valid_label(key, value).then(|| (key.to_owned(), value.to_owned()))
    };
    let pairs = text.split(',').filter(|pair| !pair.trim().is_empty());
    pairs
        .map(|pair| {
            label(pair)
                .ok_or_else(|| Invalid(format!("{pair:?} is not a label; write it like zone=a,rack=7")))
        })
        .collect()
}

/// Reads `NAMESPACE,NAMESPACE`.
pub fn namespaces(text: &str) -> Result<Vec<String>, Invalid> {
    let names = text.split(',').map(str::trim).filter(|name| !name.is_empty());
    names.map(|name| Key::new(Kind::Claim, name, "any").check().map(|()| name.to_owned())).collect()
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().trim().to_lowercase()
}

pub fn node_name(text: &str) -> Result<String, Invalid> {
    let name = Some(text.to_lowercase()).filter(|name| is_dns_name(name));
    name.ok_or_else(|| Invalid("use up to 253 letters and digits, with '-' or '.' between them".into()))
}

/// Reads `DRIVER=SOCKET`. Drivers' own flags put `unix://` before the path.
pub fn controller_endpoint(text: &str) -> Result<(String, PathBuf), Invalid> {
    let parts = text.split_once('=').map(|(driver, socket)| (driver.trim(), socket.trim()));
    match parts.map(|(driver, socket)| (driver, socket.strip_prefix("unix://").unwrap_or(socket))) {
        Some((driver, socket)) if socket.starts_with('/') => {
            check_name("driver", driver).map(|()| (driver.to_owned(), socket.into()))
        }
        _ => Err(Invalid(
            "write a driver's name and an absolute path, such as nfs.csi.k8s.io=/run/nfs/controller.sock"
                .into(),
        )),
    }
}

/// It takes the spellings that Go's flags take.
pub fn boolean() -> impl TypedValueParser<Value = bool> {
    const TRUE: [&str; 5] = ["True", "TRUE", "t", "T", "1"];
    const FALSE: [&str; 5] = ["False", "FALSE", "f", "F", "0"];
    let values = [PossibleValue::new("true").aliases(TRUE), PossibleValue::new("false").aliases(FALSE)];
    PossibleValuesParser::new(values).map(|text| text == "true" || TRUE.contains(&text.as_str()))
}

pub fn default_fs_type(text: &str) -> Result<(String, String), Invalid> {
    let (driver, fs_type) = text.split_once('=').ok_or_else(|| {
        Invalid("write a driver's name and a file system, such as ebs.csi.aws.com=ext4".into())
    })?;
    let (driver, fs_type) = (driver.trim(), fs_type.trim());
    check_name("driver", driver)?;
    check_name("file system", fs_type)?;
    Ok((driver.to_owned(), fs_type.to_owned()))
}

/// Reads `NAME=VALUE`, or a name in which `*` stands for anything.
pub fn hook_variable(text: &str) -> Result<Variable, Invalid> {
    let is_name = |name: &str, more: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || more.contains(c))
    };
    let variable = match text.split_once('=').map(|(name, value)| (name.trim(), value.trim())) {
        Some((name, value)) => is_name(name, "").then(|| Variable::Set(name.to_owned(), value.to_owned())),
        None => Pattern::new(text).ok().filter(|_| is_name(text, "*")).map(Variable::Inherited),
    };
    variable.ok_or_else(|| Invalid("write one NAME=VALUE, or one name such as TOKEN or AWS_*".into()))
}

pub fn log_key(text: &str) -> Result<String, Invalid> {
    const TAKEN: [&str; 9] =
        ["time", "level", "message", "hook", "binding", "event", "task", "queue", "output"];
    let key = (is_plain_name(text, 63) && !TAKEN.contains(&text)).then(|| text.to_owned());
    key.ok_or_else(|| Invalid("use up to 63 letters and digits, with '-', '_' or '.' between them, and no key that the log has already".into()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::{gap, mangled};

    #[test]
    fn a_time_is_taken_in_each_form() {
        let local = |text| past_time(text).unwrap().local("%F %T");
        assert_eq!(local("2026-03-01"), "2026-03-01 00:00:00");
        assert_eq!(local(" 2026-03-01 08:30 "), "2026-03-01 08:30:00");
        assert_eq!(past_time("2026-03-01T08:00:00+01:00").unwrap().to_string(), "2026-03-01T07:00:00.000Z");
        assert_eq!(past_time("7d ago").unwrap().age().as_secs() / 3600, 7 * 24);
        assert!(local("today").ends_with("00:00:00") && local("yesterday") < local("today"));
        assert!(past_time("soon").is_err() && past_time("7").is_err());
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn lists_and_pairs_read_back_whatever_the_spaces(pairs in prop::collection::btree_map("[a-z]{1,3}", "[a-z]{0,3}", 0..4), gap in gap()) {
            let joined = |items: Vec<String>| format!("{gap}{}{gap},", items.join(&format!("{gap},{gap}")));
            let (names, written) = pairs.iter().map(|(key, value)| (key.clone(), format!("{key}{gap}={gap}{value}"))).unzip();
            prop_assert_eq!(namespaces(&joined(Vec::clone(&names))), Ok(names));
            for (name, path) in &pairs {
                let endpoint = controller_endpoint(&format!("{name}{gap}={gap}unix:///{path}{gap}"));
                prop_assert_eq!(endpoint, Ok((name.clone(), format!("/{path}").into())));
                prop_assert_eq!(expectation(&format!("a/{name}{gap}={gap}{}", path.len())), Ok((format!("a/{name}"), path.len())));
            }
            prop_assert_eq!(labels(&joined(written)), Ok(pairs));
        }

        #[test]
        fn an_address_reads_back(ip in any::<std::net::IpAddr>(), port in any::<u16>()) {
            let address = SocketAddr::new(ip, port);
            prop_assert_eq!(listen_address(&address.to_string()), Ok(Some(address)));
        }

        #[test]
        fn any_time_in_the_past_is_refused_or_can_be_shown(
            text in prop_oneof![mangled("9999-12-30 23:59"), mangled("-009999-01-02T00:00:00+01:00"), mangled("584542046090y ago")],
        ) {
            if let Ok(time) = past_time(&String::from_utf8_lossy(&text)) {
                prop_assert!(time.to_string().ends_with('Z') && !time.local("%F").is_empty());
            }
        }
    }
}
