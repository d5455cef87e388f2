//! URLs, split as Kubernetes splits them. Rust's URL crates either normalize them or refuse spaces in a path.

use std::collections::HashMap;
use std::net::Ipv6Addr;

use cel::common::types::{CelBool, CelMap, CelMapKey, CelString};
use cel::common::value::Val;
use cel::{DeclarationError, Env, ExecutionError, add_member_overload, add_overload};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use super::{string, string_list};
use crate::base::text::clipped;

/// The characters besides letters and digits that may stand in each part.
const IN_USER: &str = "-._:~!$&'()*+,;=%@";
const IN_HOST: &str = "-._:~!$&'()*+,;=%[]<>\"";
const IN_PATH: &str = "-._:~!$&'()*+,;=%@[]/";
/// What is escaped in a path that has to be escaped anew.
#[rustfmt::skip]
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'$').remove(b'&').remove(b'+')
    .remove(b',').remove(b'/').remove(b':').remove(b';').remove(b'=').remove(b'@');

/// An absolute URL or an absolute path. Each part is as it was written, but the scheme is in lower case.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Url {
    scheme: String,
    user: String,
    host: String,
    /// What follows the scheme if no slash does, as in `mailto:root`.
    opaque: String,
    path: String,
    query: String,
    fragment: String,
}

cel_value!(Url, "kubernetes.URL");

pub fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    add_overload!(env, fn url: (CelString) -> Result<Url>)?;
    add_overload!(env, fn is_url: (CelString) -> CelBool, name = "isURL")?;
    add_member_overload!(env, fn get_scheme: (Url) -> CelString)?;
    add_member_overload!(env, fn get_host: (Url) -> CelString)?;
    add_member_overload!(env, fn get_hostname: (Url) -> CelString)?;
    add_member_overload!(env, fn get_port: (Url) -> CelString)?;
    add_member_overload!(env, fn get_escaped_path: (Url) -> CelString)?;
    add_member_overload!(env, fn get_query: (Url) -> CelMap)
}

impl Url {
    pub fn parse(text: &str) -> Option<Self> {
        if text.contains(|c: char| c.is_ascii_control()) {
            return None;
        }
        let (text, fragment) = text.split_once('#').unwrap_or((text, ""));
        let (text, query) = text.split_once('?').unwrap_or((text, ""));
        let (scheme, rest) = text.split_once(':').filter(|(it, _)| is_scheme(it)).unwrap_or(("", text));
        let mut url = Self {
            scheme: scheme.to_ascii_lowercase(),
            query: query.to_owned(),
            fragment: fragment.to_owned(),
            ..Self::default()
        };
        if let Some(rest) = rest.strip_prefix("//") {
            let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
            let (user, host) = authority.rsplit_once('@').unwrap_or(("", authority));
            url.user = user.to_owned();
            url.host = host.to_owned();
            url.path = path.to_owned();
        } else if rest.starts_with('/') || rest == "*" {
            url.path = rest.to_owned();
        } else if scheme.is_empty() {
            return None;
        } else {
            url.opaque = rest.to_owned();
        }
        let is_valid =
            [&url.user, &url.host, &url.path, &url.fragment].iter().all(|it| has_whole_escapes(it))
                && has_only(&url.user, IN_USER)
                && is_host(&url.host);
        is_valid.then_some(url)
    }

    pub fn bytes(&self) -> usize {
        let Self { scheme, user, host, opaque, path, query, fragment } = self;
        [scheme, user, host, opaque, path, query, fragment].iter().map(|part| part.len()).sum()
    }
}

fn is_scheme(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic()) && has_only(text, "+-.")
}

fn is_host(host: &str) -> bool {
    let (name, port) = split_port(host);
    let is_name = match name.strip_prefix('[') {
        Some(rest) => rest.strip_suffix(']').is_some_and(|address| {
            address.split_once("%25").map_or(address, |(address, _zone)| address).parse::<Ipv6Addr>().is_ok()
        }),
        None => has_only(&name.replace(|c: char| !c.is_ascii(), ""), IN_HOST),
    };
    is_name && port.bytes().all(|byte| byte.is_ascii_digit())
}

fn split_port(host: &str) -> (&str, &str) {
    host.rsplit_once(':').filter(|_| !host.ends_with(']')).unwrap_or((host, ""))
}

fn has_only(text: &str, others: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

fn has_whole_escapes(text: &str) -> bool {
    let begins_with_byte = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    text.split('%').skip(1).all(begins_with_byte)
}

fn unescaped(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn url(text: &CelString) -> Result<Url, ExecutionError> {
    Url::parse(text.inner()).ok_or_else(|| {
        let why = format!("{:?} is no absolute URL or path", clipped(text.inner()));
        ExecutionError::function_error("url", why)
    })
}

fn is_url(text: &CelString) -> CelBool {
    Url::parse(text.inner()).is_some().into()
}

fn get_scheme(this: &Url) -> CelString<'static> {
    string(&this.scheme)
}

fn get_host(this: &Url) -> CelString<'static> {
    string(unescaped(&this.host))
}

fn get_hostname(this: &Url) -> CelString<'static> {
    string(unescaped(split_port(&this.host).0.trim_matches(['[', ']'])))
}

fn get_port(this: &Url) -> CelString<'static> {
    string(split_port(&this.host).1)
}

fn get_escaped_path(this: &Url) -> CelString<'static> {
    if has_only(&this.path, IN_PATH) {
        return string(&this.path);
    }
    let bytes: Vec<u8> = percent_decode_str(&this.path).collect();
    string(percent_encode(&bytes, ESCAPED).to_string())
}

/// Returns the values of each key. A pair that cannot be read is left out.
fn get_query(this: &Url) -> CelMap<'static> {
    let is_readable = |pair: &&str| !pair.is_empty() && !pair.contains(';') && has_whole_escapes(pair);
    let mut values = HashMap::<_, Vec<_>>::new();
    for pair in this.query.replace('+', " ").split('&').filter(is_readable) {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        values.entry(unescaped(key)).or_default().push(unescaped(value));
    }
    let entries = values
        .into_iter()
        .map(|(key, values)| (CelMapKey::String(key.into()), Box::new(string_list(values)) as Box<dyn Val>));
    entries.collect::<HashMap<_, _>>().into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::mangled;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn a_url_is_split_into_the_parts_that_it_was_made_of(
            scheme in "[a-z][a+.]{0,2}", user in "(a|:|@|%41){1,3}", host in r"(a\.é|\[::1\]|)(:[0-9]{0,2})?",
            path in "(/[a :@é]{0,2}){0,2}", query in "[a?/%&]{0,3}", fragment in "[a#?/]{0,3}",
        ) {
            let url = Url::parse(&format!("{scheme}://{user}@{host}{path}?{query}#{fragment}"));
            prop_assert_eq!(url, Some(Url { scheme, user, host, opaque: String::new(), path, query, fragment }));
        }

        #[test]
        fn the_escaped_path_of_a_mangled_url_means_the_same(text in mangled("https://a:b@[::1%25e]:80/c%2Fd e?f=g&h#i")) {
            if let Some(url) = Url::parse(&String::from_utf8_lossy(&text)) {
                let escaped = get_escaped_path(&url);
                prop_assert!(escaped.inner().chars().all(|c| c.is_ascii_graphic()));
                prop_assert_eq!(unescaped(escaped.inner()), unescaped(&url.path));
            }
        }
    }
}
