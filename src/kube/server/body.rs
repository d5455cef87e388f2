//! Reads the object in a request, whether it is JSON, YAML or the binary form.

use serde_json::{Value, json};

use super::error::Refusal;
use super::object::{TYPE_FIELDS, remove_fields};
use super::request::{BINARY, JSON, MAX_BODY_BYTES, Request, Target};
use super::schema::{Checked, Message, canonical, decode_binary, messages};
use crate::base::error::Invalid;
use crate::base::text::{clipped, listed};
use crate::base::yaml;
use crate::kube::json::{MAX_DEPTH, count_maps_and_lists, count_values, depth_of, text};

/// It bounds the memory that one request takes. The largest ResourceSlice that Kubernetes allows has about half as many.
const MAX_MAPS_AND_LISTS: usize = 30_000;
/// It bounds that memory too, since a short value takes far more than its text, and a null can stand for a map.
const MAX_VALUES: usize = 200_000;

/// An object as a client wants it, without its kind and version.
pub struct Submitted {
    pub content: Value,
    pub warnings: Vec<String>,
}

pub fn parse(request: &Request, message: &Message) -> Result<Value, Refusal> {
    match request.content_type {
        "" | JSON => parse_json(request.body),
        BINARY => parse_binary(request.body, message),
        "application/yaml" => parse_yaml(request.body),
        _ => Err(Refusal::unsupported_type(&format!("send {JSON}, application/yaml or {BINARY}"))),
    }
}

fn parse_yaml(body: &[u8]) -> Result<Value, Refusal> {
    // Each value may have a key.
    match yaml::small_documents(body, 2 * MAX_VALUES, MAX_BODY_BYTES).as_deref() {
        Ok([document]) => parse_json(document.to_string().as_bytes()),
        // The parser's error is left out, since it could quote a secret.
        _ => Err(Refusal::bad_request(format!(
            "the body is not one YAML document of up to {MAX_VALUES} values and {} MiB, with its aliases filled in; \
             correct it",
            MAX_BODY_BYTES >> 20
        ))),
    }
}

fn parse_binary(body: &[u8], message: &Message) -> Result<Value, Refusal> {
    let mut room = MAX_MAPS_AND_LISTS;
    decode_binary(body, message, &mut room).ok_or_else(|| match room {
        0 => Refusal::too_many_parts(MAX_MAPS_AND_LISTS),
        _ => Refusal::bad_request("the body is not an object in Kubernetes' binary form; send JSON"),
    })
}

pub fn parse_json(body: &[u8]) -> Result<Value, Refusal> {
    if count_maps_and_lists(body) > MAX_MAPS_AND_LISTS {
        return Err(Refusal::too_many_parts(MAX_MAPS_AND_LISTS));
    }
    serde_json::from_slice(body)
        .map_err(|cause| Refusal::bad_request(format!("the body is not JSON: {cause}; correct it")))
}

/// Reads the whole object that a POST or a PUT carries.
pub fn read_object(request: &Request, target: &Target) -> Result<Submitted, Refusal> {
    let mut content = parse(request, target.kind.schema())?;
    // The binary form has every empty field, which the binder would take for set.
    if request.content_type == BINARY && target.kind.is_storage() {
        content = canonical(content, target.kind.schema())?.object;
    }
    Ok(check(content, request, target)?)
}

/// Checks the types and the names of the fields.
pub fn check(mut content: Value, request: &Request, target: &Target) -> Result<Submitted, Invalid> {
    if !content.is_object() {
        return Err(Invalid("the object is not a map; make it one".to_owned()));
    }
    if depth_of(&content) > MAX_DEPTH {
        return Err(Invalid(format!("the object is more than {MAX_DEPTH} levels deep; flatten it")));
    }
    if count_values(&content) > MAX_VALUES {
        return Err(Invalid(format!("the object has more than {MAX_VALUES} values; split it")));
    }
    for (field, expected) in TYPE_FIELDS.into_iter().zip([target.kind.name(), &target.api_version]) {
        let given = text(&content[field]);
        if !given.is_empty() && given != expected {
            return Err(Invalid(format!(
                "its {field} is {:?}, and this path takes {expected}",
                clipped(given)
            )));
        }
    }
    remove_fields(&mut content, &TYPE_FIELDS);

    let Checked { object, unknown_fields } = if target.kind.is_storage() {
        // The binder checks the rest, and knows more of its fields.
        let mut checked = canonical(json!({ "metadata": content["metadata"].take() }), &messages::READ_ONLY)?;
        content["metadata"] = checked.object["metadata"].take();
        Checked { object: content, ..checked }
    } else {
        canonical(content, target.kind.schema())?
    };
    let warnings: Vec<_> = unknown_fields.iter().map(|path| format!("unknown field {path:?}")).collect();
    match request.parameter("fieldValidation") {
        "Strict" if !warnings.is_empty() => Err(Invalid(format!(
            "strict decoding error: {}; check the spelling and the indentation",
            listed(warnings)
        ))),
        "Ignore" => Ok(Submitted { content: object, warnings: Vec::new() }),
        _ => Ok(Submitted { content: object, warnings }),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::{mangled, mangled_values};
    use crate::kube::server::Kind;
    use crate::kube::server::object::Key;
    use crate::kube::server::patch::{PATCH_TYPES, Patch};
    use crate::kube::server::rules::{self, Context};

    const CLAIM: &str = "{metadata: {name: a, labels: {b: c}, finalizers: [a.com/d], ownerReferences: [{uid: u}]},
        spec: {devices: {requests: [{name: r, exactly: {deviceClassName: c, tolerations: [{key: k}]}},
          {name: s, firstAvailable: [{name: t, capacity: {requests: {m: 1Gi}}}]}], config: [{opaque: {parameters: {e: f}}}]}},
        status: {allocation: {devices: {results: [{request: r}]}}, reservedFor: [{uid: u, $patch: delete}]}}";
    const SLICE: &str = "{metadata: {name: a}, spec: {driver: d, pool: {name: p}, devices: [{name: g, taints: [{key: k}],
        attributes: {v: {version: 1.0.0}}, capacity: {m: {value: 1Gi, requestPolicy: {validValues: [1, 2]}}}}]}}";
    /// A ConfigMap named `a` with the data `b: c`, in the binary form.
    const CONFIG_MAP: &str = "k8s\0\n\x0f\n\x02v1\x12\tConfigMap\x12\r\n\x03\n\x01a\x12\x06\n\x01b\x12\x01c";

    fn target(kind: Kind) -> Target {
        Target {
            kind,
            api_version: kind.api_version("v1"),
            namespace: "n".into(),
            name: "a".into(),
            is_status: false,
        }
    }

    fn checked(content: Value, kind: Kind) -> Option<Value> {
        check(content, &Request::new("PUT", "", JSON, &[]), &target(kind)).ok().map(|it| it.content)
    }

    #[test]
    fn the_binary_form_reads_as_its_json() {
        let request = Request::new("POST", "", BINARY, CONFIG_MAP.as_bytes());
        let read = read_object(&request, &target(Kind::ConfigMap)).unwrap();
        assert_eq!(read.content, json!({ "metadata": { "name": "a" }, "data": { "b": "c" } }));
    }

    #[test]
    fn a_body_of_many_small_maps_is_refused_in_every_form() {
        let count = MAX_MAPS_AND_LISTS + 1;
        let json = json!({ "metadata": { "ownerReferences": vec![json!({}); count] } }).to_string();
        let field = |number: u32, bytes: &[u8]| {
            let mut encoded = Vec::new();
            let mut output = protobuf::CodedOutputStream::vec(&mut encoded);
            output.write_bytes(number, bytes).and_then(|()| output.flush()).unwrap();
            drop(output);
            encoded
        };
        let binary = [b"k8s\0".to_vec(), field(2, &field(1, &field(13, b"").repeat(count)))].concat();
        for (form, body) in
            [(JSON, json.as_bytes()), ("application/yaml", json.as_bytes()), (BINARY, &binary)]
        {
            let read = read_object(&Request::new("POST", "", form, body), &target(Kind::ConfigMap));
            assert_eq!(read.err().map(|refusal| refusal.code), Some(413), "{form}");
        }
        assert!(parse_json(json!([format!("\"{}", "{".repeat(count))]).to_string().as_bytes()).is_ok());
    }

    #[test]
    fn a_small_body_that_would_swell_is_refused() {
        let nulls = json!({ "metadata": { "ownerReferences": vec![(); MAX_VALUES] } }).to_string();
        let aliases = format!("{{a: &a {}, b: [*a, *a, *a]}}", "x".repeat(MAX_BODY_BYTES / 3));
        for (form, body) in [(JSON, nulls), ("application/yaml", aliases)] {
            let read =
                read_object(&Request::new("POST", "", form, body.as_bytes()), &target(Kind::ConfigMap));
            assert!(
                read.is_err_and(|refusal| refusal.to_json().to_string().contains("200000 values")),
                "{form}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn a_broken_binary_form_is_refused_or_gives_an_object(body in mangled(CONFIG_MAP)) {
            match read_object(&Request::new("POST", "", BINARY, &body), &target(Kind::ConfigMap)) {
                Ok(read) => prop_assert!(read.content["metadata"].is_object()),
                Err(refusal) => prop_assert_eq!(refusal.code, 400),
            }
        }

        #[test]
        fn an_object_of_any_shape_is_refused_or_can_be_sent_again_and_patched(
            (kind, content, patch) in prop_oneof![
                (Just(Kind::ResourceClaim), mangled_values(CLAIM), mangled_values(CLAIM)),
                (Just(Kind::ResourceSlice), mangled_values(SLICE), mangled_values(SLICE)),
            ],
        ) {
            let Some(mut old) = checked(content, kind) else { return Ok(()) };
            prop_assert_eq!(checked(old.clone(), kind), Some(old.clone()));
            let context = Context { namespace: &|| None, check_selector: |_| Ok(()) };
            let created = rules::prepare_new(kind, &mut old, &context);
            prop_assert!(created.err().is_none_or(|refusal| refusal.code == 422));

            let body = patch.to_string();
            let mut new = old.clone();
            let patch = Patch::read(&Request::new("PATCH", "", PATCH_TYPES[2], body.as_bytes()));
            let patched = patch.and_then(|patch| patch.apply(&mut new, kind.schema()));
            if let Some(mut new) = patched.ok().and_then(|()| checked(new, kind)) {
                let _ = rules::prepare_change(&Key::of(kind, &old), &old, &mut new, kind.has_status(), &context);
                prop_assert_eq!(&new["metadata"]["uid"], &old["metadata"]["uid"]);
            }
        }
    }
}
