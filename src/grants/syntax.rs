//! How users write what a grant is to hold.

use nix::unistd::Group;

use super::wants::{MAX_DEVICES, NOTHING_TO_NARROW, VolumeWants, Wants, check_device_name, check_grant_name};
use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::base::timestamp::parse_duration;
use crate::rpc::protos::control::{AcquireRequest, DeviceRequest, VolumeRequest};

/// Reads `RESOURCE=N` or `CLASS=N`. A name alone means one device.
pub fn parse_count(text: &str) -> Result<DeviceRequest, Invalid> {
    let (resource, count) = text.split_once('=').unwrap_or((text, "1"));
    let request = for_resource(resource, Vec::new())?;
    match count.trim().parse() {
        Ok(count) if (1..=MAX_DEVICES).contains(&(count as usize)) => Ok(DeviceRequest { count, ..request }),
        _ => Err(Invalid(format!(
            "the count {:?} is not a whole number from 1 to {MAX_DEVICES}; to name a device, use device-id",
            clipped(count)
        ))),
    }
}

/// Reads `RESOURCE=ID`.
pub fn parse_id(text: &str) -> Result<DeviceRequest, Invalid> {
    match text.split_once('=').map(|(resource, id)| (resource, id.trim())) {
        Some((resource, id)) if !id.is_empty() => for_resource(resource, vec![id.to_owned()]),
        _ => Err(Invalid("write RESOURCE=ID; `nodeplug get devices RESOURCE` lists the IDs".into())),
    }
}

fn for_resource(resource: &str, ids: Vec<String>) -> Result<DeviceRequest, Invalid> {
    let request = DeviceRequest { resource: resource.trim().to_owned(), ids, ..Default::default() };
    check_device_name(&request).map(|()| request)
}

/// Adds the expression of a `--where` to the request that was written before it.
pub fn narrow(latest: Option<&mut DeviceRequest>, expression: &str) -> Result<(), Invalid> {
    let request = latest.filter(|request| request.ids.is_empty());
    request.ok_or_else(|| Invalid(NOTHING_TO_NARROW.to_owned()))?.selectors.push(expression.to_owned());
    Ok(())
}

/// Reads `[NAMESPACE/]CLAIM:PATH[:ro]`.
pub fn parse_volume(text: &str) -> Result<VolumeRequest, Invalid> {
    let (claim, path, read_only) = match text.split(':').map(str::trim).collect::<Vec<_>>()[..] {
        [claim, ..] if claim.starts_with(['/', '.']) => {
            return Err(Invalid(
                "a volume is named by its claim; for a directory, apply a hostPath pv and a pvc".into(),
            ));
        }
        [claim, path] | [claim, path, "rw"] => (claim, path, false),
        [claim, path, "ro"] => (claim, path, true),
        _ => return Err(Invalid("write CLAIM:PATH or CLAIM:PATH:ro, such as data:/var/lib/db".into())),
    };
    let request =
        VolumeRequest { claim: claim.to_owned(), path: path.to_owned(), read_only, ..Default::default() };
    VolumeWants::new(std::slice::from_ref(&request), None).map(|_| request)
}

/// Reads a group's name or number.
pub fn parse_group(text: &str) -> Result<u32, Invalid> {
    match (Group::from_name(text), text.parse()) {
        (Ok(Some(group)), _) => Ok(group.gid.as_raw()),
        (_, Ok(number)) if number != u32::MAX => Ok(number),
        (Ok(None), _) => Err(Invalid("there is no such group; create it with groupadd".into())),
        (Err(cause), _) => Err(Invalid(format!("cannot look the group up: {cause}; give its number"))),
    }
}

/// The keys of a request. Each is a flag of `acquire`, and the last is only for a container.
pub const REQUEST_KEYS: [&str; 8] =
    ["device", "where", "device-id", "claim", "claim-template", "volume", "fs-group", "wait"];
/// The limit on the text of a container's request. It leaves room for the longest expressions.
const MAX_REQUEST_BYTES: usize = 128 << 10;

/// Reads the name and wants of a standing grant: `NAME,KEY=VALUE...`.
pub fn parse_standing(text: &str) -> Result<(String, Wants), Invalid> {
    const FORM: &str = "write it like NAME,device=example.com/gpu=2,volume=data:/var/lib/db";
    let (name, items) = text.split_once(',').ok_or_else(|| Invalid(FORM.to_owned()))?;
    check_grant_name(name.trim())?;
    let request = parse_items(items, &REQUEST_KEYS[..REQUEST_KEYS.len() - 1], FORM)?;
    Ok((name.trim().to_owned(), Wants::of(&request)?))
}

/// Reads a container's annotation: `KEY=VALUE,...`. The request that it returns has no name.
pub fn parse_request(text: &str) -> Result<AcquireRequest, Invalid> {
    if text.len() > MAX_REQUEST_BYTES {
        return Err(Invalid(format!("it is longer than {} KiB; shorten it", MAX_REQUEST_BYTES >> 10)));
    }
    let request = parse_items(text, &REQUEST_KEYS, "write it like device=example.com/gpu=1,wait=30s")?;
    Wants::of(&request).map(|_| request)
}

fn parse_items(text: &str, keys: &[&str], form: &str) -> Result<AcquireRequest, Invalid> {
    let mut request = AcquireRequest::new();
    for item in split_items(text)?.into_iter().filter(|item| !item.trim().is_empty()) {
        let pair = item.split_once('=').map(|(key, value)| (key.trim(), value));
        match pair.filter(|(key, _)| keys.contains(key)) {
            Some(("device", value)) => request.devices.push(parse_count(value)?),
            Some(("device-id", value)) => request.devices.push(parse_id(value)?),
            Some(("where", value)) => narrow(request.devices.last_mut(), value)?,
            Some(("volume", value)) => request.volumes.push(parse_volume(value)?),
            Some(("claim", value)) => request.claims.push(value.to_owned()),
            Some(("claim-template", value)) => request.claim_templates.push(value.to_owned()),
            Some(("fs-group", value)) => request.fs_group = Some(parse_group(value.trim())?),
            Some(("wait", value)) => request.wait_millis = parse_wait(value.trim())?,
            _ => {
                return Err(Invalid(format!("{:?} is none of {}=; {form}", clipped(item), keys.join("=, "))));
            }
        }
    }
    Ok(request)
}

/// Returns milliseconds.
fn parse_wait(text: &str) -> Result<u64, Invalid> {
    let wait = parse_duration(text).ok();
    let millis = wait.and_then(|wait| wait.as_millis().try_into().ok());
    millis.ok_or_else(|| Invalid(format!("wait={} is not a time; write it like 30s", clipped(text))))
}

/// Splits at each comma, except for those inside the expression of a `where=`.
fn split_items(mut text: &str) -> Result<Vec<&str>, Invalid> {
    let mut items = Vec::new();
    while !text.is_empty() {
        let after_key = text.trim_start().strip_prefix("where");
        let is_expression = after_key.is_some_and(|rest| rest.trim_start().starts_with('='));
        let unclosed =
            || Invalid(format!("{:?} has a quote or a bracket that is not closed; close it", clipped(text)));
        let end = match is_expression {
            true => end_of_expression(text.as_bytes()).ok_or_else(unclosed)?,
            false => text.find(',').unwrap_or(text.len()),
        };
        items.push(&text[..end]);
        text = text.get(end + 1..).unwrap_or_default();
    }
    Ok(items)
}

/// CEL has commas only inside brackets and strings, so the first comma outside them ends an expression.
fn end_of_expression(text: &[u8]) -> Option<usize> {
    let mut depth = 0usize;
    let mut position = 0;
    while let Some(byte) = text.get(position) {
        match byte {
            b',' if depth == 0 => return Some(position),
            b'(' | b'[' | b'{' => depth += 1,
            b')' | b']' | b'}' => depth = depth.saturating_sub(1),
            b'\'' | b'"' => position = last_byte_of_string(text, position)?,
            _ => {}
        }
        position += 1;
    }
    (depth == 0).then_some(text.len())
}

/// A string is in one quote or in three. With an `r` before it, a backslash escapes nothing.
fn last_byte_of_string(text: &[u8], start: usize) -> Option<usize> {
    let three = [text[start]; 3];
    let quote = if text[start..].starts_with(&three) { &three[..] } else { &three[..1] };
    let is_raw = matches!(text[..start].last(), Some(b'r' | b'R'));
    let mut position = start + quote.len();
    while !text.get(position..)?.starts_with(quote) {
        position += if text.get(position) == Some(&b'\\') && !is_raw { 2 } else { 1 };
    }
    Some(position + quote.len() - 1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::{gap, is_readable, mangled};

    #[test]
    fn standing_grants() {
        let cases = [
            ("g,device=a/b=2", Ok("a/b=2")),
            (" g , device = a/b = 2 ,", Ok("a/b=2")),
            ("g,device=c/d,device=a/b,device=a/b=2", Ok("a/b=3, c/d=1")),
            ("g,device-id=a/b=x=1,device-id=a/b=x=1", Ok("a/b (x=1)")),
            ("g,device-id=a/b=0,device=a/b=2", Ok("a/b (0 and 2 others)")),
            ("g", Err("write it like")),
            ("g,", Err("no device")),
            ("g/h,device=a/b", Err("grant name")),
            ("g,a/b=1", Err("none of")),
            ("g,device=a/b,wait=1s", Err("none of")),
            (
                "g,volume = data : /a//b/ : ro ,volume=ns/logs:/c:rw,fs-group=5000",
                Ok("data:/a/b:ro, ns/logs:/c, fs-group 5000"),
            ),
            ("g,volume=default/data:/a,volume=data:/a/.", Ok("data:/a")),
            ("g,volume=data:/a,volume=logs:/a", Err("two volumes")),
            ("g,claim = ml/b ,claim=a,claim=default/a", Ok("claim default/a, claim ml/b")),
            ("g,claim=a/b/c", Err("lower-case")),
            ("g,volume=data", Err("CLAIM:PATH")),
            ("g,volume=data:/a:z", Err("CLAIM:PATH")),
            ("g,volume=data:a", Err("absolute")),
            ("g,volume=data:/", Err("absolute")),
            ("g,volume=data:/a/../b", Err("absolute")),
            ("g,volume=/srv:/a", Err("hostPath")),
            ("g,volume=Data:/a", Err("lower-case")),
            ("g,device=a/b,fs-group=5", Err("needs a volume")),
            ("g,device=B=1", Err("no class name")),
            ("g,device=kubernetes.io/b", Err("reserved")),
            (
                "g,device=gpu=2,device=deviceclass.resource.kubernetes.io/b",
                Ok("deviceclass.resource.kubernetes.io/b=1, gpu=2"),
            ),
            ("g,device=gpu,where=b == 1,where = a ,device=gpu", Ok("gpu=1, gpu=1 where a and b == 1")),
            ("g,device=gpu,where=a,device=gpu=2,where=a", Ok("gpu=3 where a")),
            (
                "g,device=gpu,where=a in [1, f(2, 3)],claim=c",
                Ok("gpu=1 where a in [1, f(2, 3)], claim default/c"),
            ),
            (
                r#"g,device=gpu,where=a == ',claim=(\'"',claim=c"#,
                Ok(r#"gpu=1 where a == ',claim=(\'"', claim default/c"#),
            ),
            (
                r"g,device=gpu,where=r'\' + '''a',b''',claim=c",
                Ok(r"gpu=1 where r'\' + '''a',b''', claim default/c"),
            ),
            ("g,device=gpu,where=f(a,claim=c", Err("not closed")),
            ("g,device=gpu,where='a,claim=c", Err("not closed")),
            ("g,device=gpu,where= ", Err("is empty")),
            ("g,where=a,device=gpu", Err("there is none")),
            ("g,device=gpu,device-id=a/b=0,where=a", Err("there is none")),
            ("g,device-id=gpu=0", Err("--where")),
            (
                "g,claim-template=t,claim-template=default/t",
                Ok("claim-template default/t, claim-template default/t"),
            ),
            ("g,device=a/b=0", Err("whole number")),
            ("g,device=a/b=-1", Err("whole number")),
            ("g,device=a/b=1.5", Err("whole number")),
            ("g,device=a/b=100001", Err("whole number")),
            ("g,device=a/b=100000,device=c/d", Err("up to")),
            ("g,device-id=a/b=", Err("RESOURCE=ID")),
        ];
        for (text, want) in cases {
            match (parse_standing(text), want) {
                (Ok((name, wants)), Ok(want)) => assert_eq!((&*name, &*wants.to_string()), ("g", want)),
                (Err(error), Err(want)) => assert!(error.0.contains(want), "{text}: {error}"),
                (got, _) => panic!("{text}: {got:?}"),
            }
        }
    }

    #[test]
    fn the_requests_of_containers() {
        let cases = [
            ("device=a/b=1", Ok(0)),
            ("\r\n device = a/b ,\r\n wait = 1m 30s\r\n", Ok(90_000)),
            ("", Err("no device")),
            ("wait=1s", Err("no device")),
            ("a/b=1", Err("device=example.com/gpu=1,wait=30s")),
            ("device=a/b,wait=30", Err("write it like 30s")),
            ("device=a/b,wait=soon", Err("is not a time")),
            ("device=a/b,wait=18446744073709551615s 1000ms", Err("is not a time")),
            (&"device=a/b,".repeat(20_000), Err("longer than 128 KiB")),
        ];
        for (text, want) in cases {
            match (parse_request(text), want) {
                (Ok(request), Ok(want)) => {
                    assert_eq!((request.devices.len(), request.wait_millis), (1, want))
                }
                (Err(error), Err(want)) => assert!(error.0.contains(want), "{text:.99}: {error}"),
                (got, _) => panic!("{text:.99}: {got:?}"),
            }
        }
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn order_spaces_and_split_counts_change_nothing(
            counts in prop::collection::vec(1..9u32, 1..4), path in "(/[a-z]{1,3}){1,3}", filler in r"(/|/\./)", gap in gap(), turn in 0..9usize,
        ) {
            let clean = format!("g,device=a/b={},device-id=a/b=x,volume=data:{path}:ro,claim=n/c", counts.iter().sum::<u32>());
            let mut items: Vec<_> = counts.iter().map(|count| format!("device=a/b={count}")).collect();
            let volume = format!("volume=default/data:{}/:ro", path.replace('/', &format!("{filler}/")));
            items.extend([volume, "claim=n/c".into(), "device-id=a/b=x".into(), String::new()]);
            let turn = turn % items.len();
            items.rotate_left(turn);
            let space = |text: String, sign| text.replace(sign, &format!("{gap}{sign}{gap}"));
            let messy = [',', '=', ':'].into_iter().fold(format!("{gap}g,{}", items.join(",")), space);
            prop_assert_eq!(parse_standing(&messy).unwrap(), parse_standing(&clean).unwrap());
        }

        #[test]
        fn a_mangled_line_is_refused_or_safe(text in mangled("web,device=a.com/gpu=2,where=f('a,', [1]),volume=ns/data:/var/db:ro,claim=ml/c")) {
            match parse_standing(&String::from_utf8_lossy(&text)) {
                Ok((name, wants)) => {
                    let is_plain = |path: &String| path.starts_with('/') && !path.split('/').any(|part| part == "..");
                    prop_assert!(!name.contains('/') && wants.volumes.mounts.keys().all(is_plain));
                }
                Err(error) => prop_assert!(is_readable(&error.0)),
            }
        }

        #[test]
        fn an_expression_ends_at_the_first_comma_outside_its_brackets_and_strings(
            expression in r#"(a|\[1, 2\]|f\(\{1: 2, 3: 4\}, b\)| '([,(="]|\\'|\\\\){1,3}' | r"[,\]'\\]{1,3}" | '''a'[,)]''' ){1,4}"#,
        ) {
            let request = parse_request(&format!("device=gpu,where={expression},claim=c")).unwrap();
            prop_assert_eq!((&request.devices[0].selectors, request.claims), (&vec![expression], vec!["c".to_owned()]));
        }

        #[test]
        fn the_error_about_a_long_value_in_a_request_is_short(
            text in mangled("device=a/#,device=a/b=#,device-id=a/b=#,device=#,where=#,volume=#:/#,claim=#,claim-template=#,fs-group=#,wait=#"),
            long_one in 0..11usize,
        ) {
            let text = String::from_utf8_lossy(&text).replacen('#', "1", long_one).replacen('#', &"X".repeat(20_000), 1);
            if let Err(error) = parse_request(&text.replace('#', "1")) {
                prop_assert!(is_readable(&error.0), "{:.200}", error.0);
            }
        }
    }
}
