//! Kubernetes' rule for the names of extended resources.

use crate::base::error::Invalid;
use crate::base::text::{MAX_DNS_NAME, MAX_PLAIN_NAME, clipped, is_dns_name, is_plain_name};

/// A quota prefixes the name with `requests.`, and the result must still fit 253 characters.
const MAX_DOMAIN: usize = MAX_DNS_NAME - "requests.".len();

pub fn check_resource_name(resource: &str) -> Result<(), Invalid> {
    let advice = match resource.split_once('/') {
        None => "write it as DOMAIN/NAME, such as example.com/gpu",
        Some(_) if resource.contains("kubernetes.io/") || resource.starts_with("requests.") => {
            "use a domain of your own: kubernetes.io and the prefix requests. are reserved"
        }
        Some((domain, _)) if domain.len() > MAX_DOMAIN || !is_dns_name(domain) => {
            "before the slash, use a lower-case DNS name of up to 244 characters"
        }
        Some((_, name)) if !is_plain_name(name, MAX_PLAIN_NAME) => {
            "after the slash, use up to 63 letters and digits, with '-', '_' or '.' between them"
        }
        Some(_) => return Ok(()),
    };
    Err(Invalid(format!("the resource name {:?} is not valid; {advice}", clipped(resource))))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use regex::Regex;
    use std::sync::LazyLock;

    #[test]
    fn names_follow_kubernetes() {
        let sized = |domain: usize, name: usize| format!("{}/{}", "d".repeat(domain), "n".repeat(name));
        for good in ["example.com/gpu", "a/B", "0-a.b/x_Y.z-1", "kubernetes.io.example/x", &sized(244, 63)] {
            assert_eq!(check_resource_name(good), Ok(()), "{good}");
        }
        let bad = [
            "",
            "gpu",
            "/gpu",
            "a/",
            "a/b/c",
            "A/b",
            "a_b/c",
            "a..b/c",
            "a-.b/c",
            "a/-b",
            "a/b.",
            "a/b c",
            "a/é",
            "kubernetes.io/x",
            "gpu.kubernetes.io/x",
            "requests.a/b",
            &sized(245, 1),
            &sized(1, 64),
        ];
        for name in bad {
            assert!(check_resource_name(name).is_err(), "{name}");
        }
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(4000))]

        #[test]
        fn the_rule_is_kubernetes_pattern(name in "[a0Z._-]{0,5}/?[a0Z._/-]{0,4}") {
            static PATTERN: LazyLock<Regex> = LazyLock::new(|| {
                let label = "[a-z0-9]([-a-z0-9]*[a-z0-9])?";
                Regex::new(&format!(r"^{label}(\.{label})*/([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$")).unwrap()
            });
            prop_assert_eq!(check_resource_name(&name).is_ok(), PATTERN.is_match(&name));
        }
    }
}
