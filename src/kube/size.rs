//! Reads and writes Kubernetes quantities with exact arithmetic.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use crate::base::error::Invalid;
use crate::base::text::clipped;

const STORAGE: &str = "storage";
const BILLION: u128 = 1_000_000_000;
const MAX_DECIMALS: usize = 19;
const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
/// Each is a thousand times the one before, from a billionth.
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

pub type Resources = Option<BTreeMap<String, Quantity>>;

/// A size in billionths of a byte, which is also the precision that Kubernetes rounds up to. It is at most `i64::MAX`
/// bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(u128);

impl Size {
    pub fn from_bytes(bytes: i64) -> Self {
        Self(u128::try_from(bytes).unwrap_or_default() * BILLION)
    }

    /// Rounded up.
    pub fn bytes(self) -> i64 {
        self.0.div_ceil(BILLION).try_into().unwrap_or(i64::MAX)
    }

    pub fn billionths(self) -> u128 {
        self.0
    }

    /// The `storage` entry, as it is written.
    pub fn written(resources: &Resources) -> Option<&str> {
        Some(&resources.as_ref()?.get(STORAGE)?.0)
    }

    /// Zero unless there is a valid `storage` entry.
    pub fn of(resources: &Resources) -> Self {
        Self::written(resources).and_then(|written| written.parse().ok()).unwrap_or_default()
    }

    pub fn as_resources(self) -> Resources {
        Some([(STORAGE.to_owned(), Quantity(self.to_string()))].into())
    }

    /// With three digits or so, for people.
    pub fn rounded(self) -> String {
        let units =
            BINARY.iter().zip(1..).map(|(unit, power)| (unit, self.bytes() as f64 / 1024f64.powi(power)));
        match units.take_while(|(_, count)| *count >= 1.0).last() {
            Some((unit, count)) => format!("{count:.*}{unit}", usize::from(count < 100.0)),
            None => self.bytes().to_string(),
        }
    }
}

impl FromStr for Size {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let not_a_size =
            || Invalid(format!("{:?} is not a size; write it like 500Mi, 10Gi or 1.5T", clipped(text)));
        let unsigned = text.trim().strip_prefix('+').unwrap_or(text.trim());
        let digits = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
        let (number, suffix) = unsigned.split_at(digits);
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') {
            return Err(not_a_size());
        }
        // Further digits stand for less than a byte in any unit.
        let fraction = &fraction[..fraction.len().min(MAX_DECIMALS)];
        let mantissa = format!("{whole}{fraction}").parse::<u128>().ok();
        let (mantissa, (factor, exponent)) = mantissa.zip(scale(suffix)).ok_or_else(not_a_size)?;

        let exponent = exponent + 9 - fraction.len() as i64;
        let power = u32::try_from(exponent.unsigned_abs()).ok().and_then(|power| 10u128.checked_pow(power));
        let billionths = mantissa.checked_mul(factor).and_then(|scaled| match power {
            _ if exponent < 0 => Some(scaled.div_ceil(power.unwrap_or(u128::MAX))),
            _ if scaled == 0 => Some(0),
            power => scaled.checked_mul(power?),
        });
        // Kubernetes caps a larger size at the maximum. An example is "8Ei", which stands for no limit.
        Ok(Self(billionths.unwrap_or(u128::MAX)).min(Self::from_bytes(i64::MAX)))
    }
}

/// What the suffix multiplies by: a factor, and a power of ten.
fn scale(suffix: &str) -> Option<(u128, i64)> {
    if let Some(step) = BINARY.iter().position(|unit| *unit == suffix) {
        return Some((1 << (10 * (step + 1)), 0));
    }
    if let Some(step) = DECIMAL.iter().position(|unit| *unit == suffix) {
        return Some((1, 3 * step as i64 - 9));
    }
    Some((1, suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?.into()))
}

/// Spells a quantity as Kubernetes does: in the kind of unit that it was written in, and with the largest unit that
/// needs no fraction. Returns `None` if it is not a quantity.
pub fn canonical_quantity(text: &str) -> Option<String> {
    let text = text.trim();
    let (sign, unsigned) = text.strip_prefix('-').map_or(("", text), |unsigned| ("-", unsigned));
    if !sign.is_empty() && !unsigned.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
        return None;
    }
    let Size(billionths) = unsigned.parse().ok()?;
    if billionths == 0 {
        return Some("0".to_owned());
    }
    let suffix = unsigned.trim_start_matches(|c: char| c.is_ascii_digit() || "+.".contains(c));
    if BINARY.contains(&suffix) && billionths % BILLION == 0 && billionths / BILLION >= 1024 {
        let (count, step) = largest_unit(billionths / BILLION, 1024);
        let unit = step.checked_sub(1).map_or("", |step| BINARY[step]);
        return Some(format!("{sign}{count}{unit}"));
    }
    let (count, step) = largest_unit(billionths, 1000);
    let exponent = 3 * step as i64 - 9;
    let has_exponent = !BINARY.contains(&suffix) && !DECIMAL.contains(&suffix);
    Some(match has_exponent && exponent != 0 {
        true => format!("{sign}{count}e{exponent}"),
        false => format!("{sign}{count}{}", DECIMAL[step]),
    })
}

/// Divides `count`, which is not zero, by `factor` for as long as nothing remains. Also returns how often that was.
fn largest_unit(mut count: u128, factor: u128) -> (u128, usize) {
    let mut steps = 0;
    while count.is_multiple_of(factor) {
        count /= factor;
        steps += 1;
    }
    (count, steps)
}

impl fmt::Display for Size {
    /// In whole bytes, with the unit that makes it shortest.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self.bytes();
        let binary = BINARY.iter().zip(1..).map(|(unit, power)| (unit, 1024i64.pow(power)));
        let decimal = DECIMAL[3..].iter().zip(0..).map(|(unit, power)| (unit, 1000i64.pow(power)));
        let exact = binary.chain(decimal).filter(|(_, size)| bytes % size == 0 && *size <= bytes);
        let (unit, size) = exact.max_by_key(|(_, size)| *size).unwrap_or((&"", 1));
        write!(f, "{}{unit}", bytes / size)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn quantities_are_read_exactly() {
        let cases = [
            ("1Gi", 1 << 30, "1Gi"),
            (" +1.5Gi ", 3 << 29, "1536Mi"),
            ("1G", 1_000_000_000, "1G"),
            ("12e6", 12_000_000, "12M"),
            ("1E", 1_000_000_000_000_000_000, "1E"),
            ("1E3", 1000, "1k"),
            ("1.1Gi", 1_181_116_007, "1181116007"),
            (".5k", 500, "500"),
            ("5.", 5, "5"),
            ("100m", 1, "1"),
            ("1e-99", 1, "1"),
            ("0", 0, "0"),
            ("9223372036854775807", i64::MAX, "9223372036854775807"),
            ("8Ei", i64::MAX, "9223372036854775807"),
            ("1e99", i64::MAX, "9223372036854775807"),
            ("0e99", 0, "0"),
            ("1.5000000000000000000000000000000000000000Gi", 3 << 29, "1536Mi"),
        ];
        for (text, bytes, shown) in cases {
            let size: Size = text.parse().unwrap();
            assert_eq!((size.bytes(), &*size.to_string()), (bytes, shown), "{text}");
        }
        let size = |text: &str| text.parse::<Size>();
        assert!(size("9007199254740993").unwrap() > size("8Pi").unwrap());
        assert!(size("1001m").unwrap() < size("1002m").unwrap());
        for text in ["", "Gi", "1GB", "1gi", "1K", "1 Gi", "-1Gi", "1.2.3", "1e", "1e1.5", "."] {
            assert!(size(text).is_err(), "{text}");
        }
        assert_eq!(
            [5, 1536, 200 << 20].map(|bytes| Size::from_bytes(bytes).rounded()),
            ["5", "1.5Ki", "200Mi"]
        );
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(2000))]

        #[test]
        fn what_is_shown_reads_back(count in 0..i64::MAX, shift in 0..63) {
            let size = Size::from_bytes(count >> shift << (shift / 10 * 10));
            prop_assert_eq!(size.to_string().parse(), Ok(size));
        }

        #[test]
        fn a_fraction_of_a_unit_is_exact(thousandths in 0..8_000_000u128, step in 0..5u32, zeros in "0{0,3}") {
            let number = format!("+{zeros}{}.{:03}{zeros}", thousandths / 1000, thousandths % 1000);
            let (binary, decimal) = (BINARY[step as usize], DECIMAL[step as usize + 4]);
            for (suffix, base) in [(binary, 1024u128), (decimal, 1000), (&format!("e{}", 3 * step + 3), 1000)] {
                let billionths = thousandths * base.pow(step + 1) * 1_000_000;
                prop_assert_eq!(format!("{number}{suffix}").parse(), Ok(Size(billionths)));
            }
        }

        #[test]
        fn any_text_is_refused_or_within_range(text in "[+-]?[0-9.]{0,45}([eE][+-]?[0-9]{0,11}|[kKMEimn é]{0,2})") {
            prop_assert!(text.parse::<Size>().unwrap_or_default() <= Size::from_bytes(i64::MAX));
        }

        #[test]
        fn the_canonical_spelling_has_the_same_amount(text in r"-?[0-9]{1,19}(\.[0-9]{0,4})?([KMGE]i|[numkMGE]|e-?[0-9]{1,2})?") {
            let amount = |text: &str| text.trim_start_matches('-').parse::<Size>().unwrap();
            let canonical = canonical_quantity(&text).unwrap();
            prop_assert_eq!(amount(&canonical), amount(&text));
            prop_assert_eq!(canonical.starts_with('-'), text.starts_with('-') && canonical != "0");
        }

        #[test]
        fn a_quantity_has_one_sign_at_most(text in "[-+ ]{0,3}1") {
            prop_assert_eq!(canonical_quantity(&text).is_some(), ["1", "+1", "-1"].contains(&text.trim()));
        }
    }
}
