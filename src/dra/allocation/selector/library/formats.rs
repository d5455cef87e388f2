//! The named formats, as in `format.dns1123Label().validate(text)`.

use base64::Engine;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use cel::common::types::{CelOptional, CelString};
use cel::common::value::{CowVal, Val};
use cel::{DeclarationError, Env, add_member_overload, add_overload};

use super::string_list;
use super::time::parse_timestamp;
use super::url::Url;
use crate::base::text::{is_dns_label, is_dns_name, is_plain_name};

const MAX_LABEL: usize = 63;

#[derive(Clone, Copy, Debug)]
pub struct Format {
    name: &'static str,
    accepts: fn(&str) -> bool,
}

const FORMATS: [Format; 13] = [
    Format { name: "dns1123Label", accepts: is_label },
    Format { name: "dns1123Subdomain", accepts: is_dns_name },
    Format { name: "dns1035Label", accepts: is_label_with_initial },
    Format { name: "dns1123LabelPrefix", accepts: |text| is_label(&completed(text)) },
    Format { name: "dns1123SubdomainPrefix", accepts: |text| is_dns_name(&completed(text)) },
    Format { name: "dns1035LabelPrefix", accepts: |text| is_label_with_initial(&completed(text)) },
    Format { name: "qualifiedName", accepts: is_qualified_name },
    Format { name: "labelValue", accepts: |text| text.is_empty() || is_plain_name(text, MAX_LABEL) },
    Format { name: "uri", accepts: |text| Url::parse(text).is_some() },
    Format { name: "uuid", accepts: |text| text.len() <= 36 && uuid::Uuid::try_parse(text).is_ok() },
    Format { name: "byte", accepts: is_base64 },
    Format { name: "date", accepts: |text| parse_timestamp(&format!("{text}T00:00:00Z")).is_some() },
    Format { name: "datetime", accepts: |text| parse_timestamp(&text.to_ascii_uppercase()).is_some() },
];

cel_value!(Format, "kubernetes.NamedFormat");

impl PartialEq for Format {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

pub fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    for format in FORMATS {
        let name = format!("format.{}", format.name);
        env.add_overload_with(&name, &name, vec![], move |_| Ok(CowVal::owned(format)))?;
    }
    add_overload!(env, fn named: (CelString) -> CelOptional, name = "format.named")?;
    add_member_overload!(env, fn validate: (Format, CelString) -> CelOptional)
}

fn named(name: &CelString) -> CelOptional<'static> {
    FORMATS.iter().find(|format| format.name == name.inner()).map(Val::clone_as_boxed).into()
}

/// Returns no value if the text has the format, and otherwise a list of complaints.
fn validate(format: &Format, text: &CelString) -> CelOptional<'static> {
    if (format.accepts)(text.inner()) {
        return CelOptional::none();
    }
    CelOptional::of(Box::new(string_list([format!("does not have the format {}", format.name)])))
}

fn is_label(text: &str) -> bool {
    text.len() <= MAX_LABEL && is_dns_label(text)
}

fn is_label_with_initial(text: &str) -> bool {
    is_label(text) && text.starts_with(|c: char| c.is_ascii_lowercase())
}

/// A prefix may end in a dash, since more will follow.
fn completed(prefix: &str) -> String {
    match prefix.strip_suffix('-') {
        Some(start) if !start.is_empty() => format!("{start}a"),
        _ => prefix.to_owned(),
    }
}

fn is_qualified_name(text: &str) -> bool {
    match text.split_once('/') {
        Some((domain, name)) => is_dns_name(domain) && is_plain_name(name, MAX_LABEL),
        None => is_plain_name(text, MAX_LABEL),
    }
}

fn is_base64(text: &str) -> bool {
    let lenient = GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true);
    !text.is_empty() && GeneralPurpose::new(&base64::alphabet::STANDARD, lenient).decode(text).is_ok()
}
