//! What is known of a value before the selector runs, and what each operator and function makes of it.

use std::iter::successors;
use std::rc::Rc;

use cel::common::ast::operators;
use cel::common::decls::OverloadDecl;
use cel::common::types::Kind;

/// Comparing and dropping types recurse, so what a deeper container holds counts as not known.
const MAX_DEPTH: usize = 16;
const DURATION: &str = "google.protobuf.Duration";
const TIMESTAMP: &str = "google.protobuf.Timestamp";
const NUMBERS: [&str; 3] = ["int", "uint", "double"];
const OTHERS_WITH_ORDER: [&str; 5] = ["bool", "string", "bytes", DURATION, TIMESTAMP];

#[derive(Clone)]
pub struct Type {
    /// CEL's name for the type. It is `dyn` if the type is not known.
    pub name: Rc<str>,
    /// The type of a list's elements, of a map's values, or of an optional's value.
    inner: Option<Rc<Type>>,
}

impl Type {
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), inner: None }
    }

    pub fn unknown() -> Self {
        Self::named("dyn")
    }

    pub fn in_list(self) -> Self {
        self.inside("list")
    }

    pub fn in_map(self) -> Self {
        self.inside("map")
    }

    pub fn in_optional(self) -> Self {
        self.inside("optional_type")
    }

    fn inside(self, container: &str) -> Self {
        let depth = successors(Some(&self), |it| it.inner.as_deref()).count();
        Self { name: container.into(), inner: (depth < MAX_DEPTH).then(|| Rc::new(self)) }
    }

    pub fn inner(&self) -> Self {
        self.inner.as_deref().cloned().unwrap_or_else(Self::unknown)
    }

    pub fn is(&self, name: &str) -> bool {
        &*self.name == name
    }

    pub fn may_be(&self, name: &str) -> bool {
        self.is(name) || self.is("dyn")
    }

    fn may_be_any(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.may_be(name))
    }

    /// Returns what is known of a value that has either type, unless the two are surely different.
    pub fn common(&self, other: &Self) -> Option<Self> {
        let is_open = |it: &Self| it.is("dyn") || it.is("null_type");
        if is_open(self) || is_open(other) {
            return Some(Self::unknown());
        }
        let inner = match (&self.inner, &other.inner) {
            (Some(one), Some(other)) => Some(Rc::new(one.common(other)?)),
            _ => None,
        };
        (self.name == other.name).then(|| Self { name: self.name.clone(), inner })
    }
}

/// Returns the type of an operator's result, unless the operator surely does not take these operands.
pub fn of_operator(operator: &str, operands: &[Type]) -> Option<Type> {
    use operators::*;
    let bool_if = |fits: bool| fits.then(|| Type::named("bool"));
    match (operator, operands) {
        (LOGICAL_AND | LOGICAL_OR | LOGICAL_NOT | NOT_STRICTLY_FALSE, _) => {
            bool_if(operands.iter().all(|it| it.may_be("bool")))
        }
        (CONDITIONAL, [condition, one, other]) => one.common(other).filter(|_| condition.may_be("bool")),
        (EQUALS | NOT_EQUALS, [one, other]) => bool_if(one.common(other).is_some()),
        (LESS | LESS_EQUALS | GREATER | GREATER_EQUALS, _) => {
            let are_all = |names: &[&str]| operands.iter().all(|it| it.may_be_any(names));
            bool_if(are_all(&NUMBERS) || OTHERS_WITH_ORDER.iter().any(|name| are_all(&[name])))
        }
        (IN, [element, list]) if list.is("list") => bool_if(element.common(&list.inner()).is_some()),
        (IN, [_, map]) => bool_if(map.may_be("map")),
        (NEGATE, [number]) => number.may_be_any(&["int", "double"]).then(|| number.clone()),
        (INDEX, [optional, index]) if optional.is("optional_type") => {
            indexed(&optional.inner(), index).map(Type::in_optional)
        }
        (INDEX, [container, index]) => indexed(container, index),
        (OPT_INDEX, [container, index]) => {
            let container = if container.is("optional_type") { container.inner() } else { container.clone() };
            indexed(&container, index).map(Type::in_optional)
        }
        (ADD | SUBSTRACT, [one, other]) if one.is(TIMESTAMP) || other.is(TIMESTAMP) => {
            operands.iter().all(|it| it.may_be_any(&[TIMESTAMP, DURATION])).then(Type::unknown)
        }
        (_, [one, other]) => {
            let takes = |it: &Type| match operator {
                ADD => it.may_be_any(&NUMBERS) || it.may_be_any(&["string", "bytes", "list", DURATION]),
                SUBSTRACT => it.may_be_any(&NUMBERS) || it.is(DURATION),
                MODULO => it.may_be_any(&["int", "uint"]),
                _ => it.may_be_any(&NUMBERS),
            };
            let common = one.common(other).filter(|_| takes(one) && takes(other))?;
            // Both operands have one type, so it is enough to know that of either.
            let number = operands.iter().find(|it| NUMBERS.contains(&&*it.name) || it.is("string"));
            Some(number.cloned().unwrap_or(common))
        }
        _ => None,
    }
}

fn indexed(container: &Type, index: &Type) -> Option<Type> {
    (container.may_be("map") || (container.is("list") && index.may_be("int"))).then(|| container.inner())
}

/// Whether the overload may take these arguments. A method's receiver is the first.
pub fn may_take(function: &str, overload: &OverloadDecl, arguments: &[Type]) -> bool {
    let fits = |(parameter, argument): (&cel::common::types::Type, &Type)| {
        matches!(parameter.kind(), Kind::Dyn | Kind::TypeParam)
            || argument.may_be(parameter.name())
            || (parameter.name() == "pattern" && argument.is("string"))
    };
    if overload.arg_types().len() != arguments.len() || !overload.arg_types().zip(arguments).all(fits) {
        return false;
    }
    match (function, arguments) {
        // The `cel` crate has these two, and Kubernetes does not.
        ("isMask", _) => false,
        ("reverse", [receiver]) => receiver.may_be("list"),
        ("sum", [list]) => list.inner().may_be_any(&NUMBERS) || list.inner().is(DURATION),
        ("min" | "max" | "isSorted" | "sort", [list]) => {
            list.inner().may_be_any(&NUMBERS) || list.inner().may_be_any(&OTHERS_WITH_ORDER)
        }
        ("join", [list, ..]) => list.inner().may_be("string"),
        ("orValue" | "indexOf" | "lastIndexOf", [container, value]) => {
            container.inner().common(value).is_some()
        }
        ("sets.contains" | "sets.equivalent" | "sets.intersects", [one, other]) => {
            one.common(other).is_some()
        }
        _ => true,
    }
}

/// Returns the type of a function's result. The `cel` crate does not record it for most functions.
pub fn of_function(function: &str, arguments: &[Type]) -> Type {
    let first = arguments.first().cloned().unwrap_or_else(Type::unknown);
    let strings = || Type::named("string").in_list();
    Type::named(match function {
        "bool" | "bytes" | "double" | "int" | "string" | "type" | "uint" => function,
        "contains" | "startsWith" | "endsWith" | "matches" | "includes" | "hasValue" | "containsIP"
        | "containsCIDR" | "ip.isCanonical" => "bool",
        _ if function.starts_with("is") || function.starts_with("sets.") => "bool",
        "charAt" | "join" | "lowerAscii" | "upperAscii" | "trim" | "replace" | "substring" | "format"
        | "strings.quote" | "find" | "getScheme" | "getHost" | "getHostname" | "getPort"
        | "getEscapedPath" => "string",
        "split" | "findAll" => return strings(),
        "getQuery" => return strings().in_map(),
        "validate" => return strings().in_optional(),
        "size" | "indexOf" | "lastIndexOf" | "compareTo" | "sign" | "asInteger" | "major" | "minor"
        | "patch" | "family" | "prefixLength" => "int",
        _ if function.starts_with("get") => "int",
        "asApproximateFloat" => "double",
        "quantity" | "add" | "sub" => "kubernetes.Quantity",
        "semver" => "kubernetes.Semver",
        "url" => "kubernetes.URL",
        "ip" => "net.IP",
        "cidr" | "masked" => "net.CIDR",
        "duration" => DURATION,
        "timestamp" => TIMESTAMP,
        "format.named" => return Type::named("kubernetes.NamedFormat").in_optional(),
        _ if function.starts_with("format.") => "kubernetes.NamedFormat",
        "lists.range" => return Type::named("int").in_list(),
        "flatten" | "unwrapOpt" | "optional.unwrap" => "list",
        "slice" | "distinct" | "reverse" | "sort" | "@sortByAssociatedKeys" => {
            return first.inner().in_list();
        }
        "sum" | "min" | "max" | "value" | "orValue" => return first.inner(),
        "first" | "last" => return first.inner().in_optional(),
        "optional.of" | "optional.ofNonZeroValue" | "optional.none" => return first.in_optional(),
        "cel.@mapInsert" => "map",
        _ => "dyn",
    })
}
