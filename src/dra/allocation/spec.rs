//! Reads claims and classes. An unknown field is refused, since ignoring it could give a wrong device.

use serde_json::Value;

use super::{MAX_DEVICES, Refusal};
use crate::base::error::Invalid;
use crate::base::text::clipped;

pub struct Claim<'a> {
    /// What messages call it.
    pub title: String,
    pub requests: Vec<Request<'a>>,
    pub config: Vec<Config<'a>>,
}

pub struct Request<'a> {
    pub title: String,
    pub name: &'a str,
    pub class: &'a str,
    pub selectors: Vec<&'a str>,
    pub amount: Amount,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Amount {
    Exactly(usize),
    All,
}

pub struct Config<'a> {
    /// An empty list stands for all.
    pub requests: Vec<&'a str>,
    pub opaque: &'a Value,
}

pub struct Class<'a> {
    pub title: String,
    pub selectors: Vec<&'a str>,
    pub opaque: Vec<&'a Value>,
}

impl<'a> Claim<'a> {
    pub fn read(name: &str, spec: &'a Value) -> Result<Self, Refusal> {
        let title = format!("resourceclaim {name}");
        Self::from_spec(&title, Field::spec(spec)).map_err(|why| Refusal::Invalid(format!("{title}: {why}")))
    }

    fn from_spec(title: &str, spec: Field<'a>) -> Result<Self, Invalid> {
        let [devices] = spec.only(["devices"])?;
        let [requests, config] = devices.only(["requests", "config"])?;
        let requests = requests.each(|request| read_request(title, request))?;
        let config = config.each(|config| read_config(config, &requests))?;

        let at_least =
            |request: &Request| if let Amount::Exactly(count) = request.amount { count } else { 1 };
        check_total(requests.iter().map(at_least).fold(0, usize::saturating_add))?;
        for (index, request) in requests.iter().enumerate() {
            if requests[..index].iter().any(|earlier| earlier.name == request.name) {
                return Err(Invalid(format!("two requests are named {}; rename one", clipped(request.name))));
            }
        }
        Ok(Self { title: title.to_owned(), requests, config })
    }
}

impl<'a> Class<'a> {
    pub fn read(name: &str, class: &'a Value) -> Result<Self, Refusal> {
        let title = format!("deviceclass {name}");
        let invalid = |why| Refusal::Invalid(format!("{title}: {why}"));
        // The third only matters to pods that ask for an extended resource.
        let [selectors, config, _] = Field::spec(&class["spec"])
            .only(["selectors", "config", "extendedResourceName"])
            .map_err(invalid)?;
        let selectors = selectors.each(read_selector).map_err(invalid)?;
        let opaque = config.each(|it| it.only(["opaque"]).and_then(|[it]| it.required())).map_err(invalid)?;
        Ok(Self { title, selectors, opaque })
    }
}

pub fn check_total(devices: usize) -> Result<(), Invalid> {
    if devices <= MAX_DEVICES {
        return Ok(());
    }
    Err(Invalid(format!(
        "it asks for {devices} devices, and a claim can have {MAX_DEVICES}; split it into several"
    )))
}

fn read_request<'a>(claim: &str, request: Field<'a>) -> Result<Request<'a>, Invalid> {
    let [name, exactly] = request.only(["name", "exactly"])?;
    let [class, selectors, mode, count] =
        exactly.only(["deviceClassName", "selectors", "allocationMode", "count"])?;
    let amount = match if mode.is_set() { mode.text()? } else { "ExactCount" } {
        "ExactCount" if count.is_set() => Amount::Exactly(count.positive()?),
        "ExactCount" => Amount::Exactly(1),
        "All" if count.is_set() => {
            return Err(Invalid(count.problem("cannot go with allocationMode All; remove it")));
        }
        "All" => Amount::All,
        _ => return Err(Invalid(mode.problem("is not supported with this value; use ExactCount or All"))),
    };
    let name = name.text()?;
    Ok(Request {
        title: format!("{claim}, request {}", clipped(name)),
        name,
        class: class.text()?,
        selectors: selectors.each(read_selector)?,
        amount,
    })
}

fn read_selector(selector: Field<'_>) -> Result<&str, Invalid> {
    let [cel] = selector.only(["cel"])?;
    let [expression] = cel.only(["expression"])?;
    expression.text()
}

fn read_config<'a>(config: Field<'a>, known: &[Request]) -> Result<Config<'a>, Invalid> {
    let [requests, opaque] = config.only(["requests", "opaque"])?;
    let requests = requests.each(|request| match request.text()? {
        name if known.iter().any(|it| it.name == name) => Ok(name),
        _ => Err(Invalid(request.problem("names no request of this claim; correct it"))),
    })?;
    Ok(Config { requests, opaque: opaque.required()? })
}

/// A part of a spec that knows where it is.
struct Field<'a> {
    path: String,
    value: &'a Value,
}

impl<'a> Field<'a> {
    fn spec(value: &'a Value) -> Self {
        Self { path: "spec".to_owned(), value }
    }

    fn problem(&self, what: &str) -> String {
        format!("{} {what}", self.path)
    }

    fn is_set(&self) -> bool {
        is_set(self.value)
    }

    fn child(&self, name: &str) -> Self {
        Self { path: format!("{}.{}", self.path, clipped(name)), value: &self.value[name] }
    }

    /// These fields, if no other is set.
    fn only<const N: usize>(&self, names: [&str; N]) -> Result<[Self; N], Invalid> {
        if self.is_set() && !self.value.is_object() {
            return Err(Invalid(self.problem("is not a map; make it one")));
        }
        let mut fields = self.value.as_object().into_iter().flatten();
        match fields.find(|(name, value)| !names.contains(&name.as_str()) && is_set(value)) {
            Some((name, _)) => Err(Invalid(self.child(name).problem("is not supported; remove it"))),
            None => Ok(names.map(|name| self.child(name))),
        }
    }

    fn each<T>(&self, read: impl FnMut(Self) -> Result<T, Invalid>) -> Result<Vec<T>, Invalid> {
        if self.is_set() && !self.value.is_array() {
            return Err(Invalid(self.problem("is not a list; make it one")));
        }
        let items = self.value.as_array().into_iter().flatten().enumerate();
        items
            .map(|(index, value)| Self { path: format!("{}[{index}]", self.path), value })
            .map(read)
            .collect()
    }

    fn required(&self) -> Result<&'a Value, Invalid> {
        if self.is_set() { Ok(self.value) } else { Err(Invalid(self.problem("is missing; set it"))) }
    }

    fn text(&self) -> Result<&'a str, Invalid> {
        self.required()?.as_str().ok_or_else(|| Invalid(self.problem("is not a string; put it in quotes")))
    }

    fn positive(&self) -> Result<usize, Invalid> {
        let number = self.value.as_u64().and_then(|it| usize::try_from(it).ok()).filter(|it| *it > 0);
        number.ok_or_else(|| Invalid(self.problem("is not a whole number above 0; make it one")))
    }
}

pub fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(_) => true,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => fields.values().any(is_set),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::{mangled_values, pointers};

    proptest! {
        #![proptest_config(crate::base::testing::seeded(500))]

        #[test]
        fn an_unknown_field_is_refused_wherever_it_is_set(mut spec in mangled_values("{devices: {
            requests: [{name: r, exactly: {deviceClassName: c, count: 2, selectors: [{cel: {expression: 'true'}}]}}],
            config: [{requests: [r], opaque: {driver: d}}]}}"), place in any::<prop::sample::Index>(),
        ) {
            let was_valid = Claim::read("c", &spec).is_ok();
            let mut places = pointers(&spec);
            places.retain(|place| !place.contains("opaque"));
            if let Some(fields) = spec.pointer_mut(place.get::<String>(&places)).and_then(Value::as_object_mut) && was_valid {
                // An empty map may stand where a list or a number belongs, and is then refused for its type.
                let cause = if fields.values().any(is_set) { "novelty is not supported" } else { " is not " };
                fields.insert("novelty".into(), true.into());
                prop_assert!(matches!(Claim::read("c", &spec), Err(Refusal::Invalid(why)) if why.contains(cause)));
            }
        }
    }
}
