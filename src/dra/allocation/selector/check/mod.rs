//! Finds the mistakes in a selector that need no device to show, as an API server does when it stores one.
//!
//! This is less than CEL's type checker: wherever a type is not known, the expression passes.

mod types;

use cel::common::ast::{CallExpr, ComprehensionExpr, EntryExpr, Expr, ListExpr, MapExpr, operators};
use cel::{Context, IdedExpr};

use super::tree::{dotted_name, string_literal};
use super::{ENVIRONMENT, cause, device};
use crate::base::error::Invalid;
use crate::base::text::{clipped, nearest};
use types::Type;

/// An API server runs these on a literal at once, and refuses the expression if that fails.
const CONVERSIONS: [&str; 6] = ["bool", "double", "duration", "int", "timestamp", "uint"];

/// A user who writes one of these before a dot means a function, and not a variable.
const NAMESPACES: [&str; 7] = ["base64", "format", "lists", "math", "optional", "sets", "strings"];

/// Also joins the parts of names such as `sets.contains` and `net.IP`, so that each name left in the tree is a whole
/// one. The text of an error completes a sentence that begins with "the selector".
pub fn check(tree: &mut IdedExpr) -> Result<(), Invalid> {
    let variables = vec![(device::NAME.to_owned(), Type::named(device::TYPE_NAME))];
    let result = Checker { variables, may_mix_types: false }.check(tree)?;
    if !result.may_be("bool") {
        return Err(Invalid(format!("has a result of the type {}; make it a bool", result.name)));
    }
    Ok(())
}

struct Checker {
    /// The innermost is the last.
    variables: Vec<(String, Type)>,
    /// The elements of a list or a map have to have one type, except anywhere in a call of `format`.
    may_mix_types: bool,
}

impl Checker {
    fn check(&mut self, node: &mut IdedExpr) -> Result<Type, Invalid> {
        if let Some(name) = dotted_name(node)
            && self.variable(name.split('.').next().unwrap_or_default()).is_none()
            && ENVIRONMENT.types().find_type(&name).is_some()
        {
            node.expr = Expr::Ident(name);
            return Ok(Type::named("type"));
        }
        match &mut node.expr {
            Expr::Literal(literal) => Ok(Type::named(literal.to_val().get_type().name())),
            Expr::Ident(name) => self.variable(name).ok_or_else(|| self.unknown_variable(name)),
            Expr::Select(select) => {
                let field = field_type(&self.check(&mut select.operand)?, &select.field)?;
                Ok(if select.test { Type::named("bool") } else { field })
            }
            Expr::Call(call) => self.check_call(call),
            Expr::Comprehension(comprehension) => self.check_loop(comprehension),
            Expr::List(list) => self.check_list(list),
            Expr::Map(map) => self.check_map(map),
            Expr::Struct(_) | Expr::Unspecified => Err(Invalid("builds an object; use a map".to_owned())),
        }
    }

    fn variable(&self, name: &str) -> Option<Type> {
        // A leading dot asks for the outermost variable.
        let found = match name.strip_prefix('.') {
            Some(name) => self.variables.first().filter(|(known, _)| known == name),
            None => self.variables.iter().rfind(|(known, _)| known == name),
        };
        found.map(|(_, known_type)| known_type.clone())
    }

    fn unknown_variable(&self, name: &str) -> Invalid {
        // The variables that macros add have names that no expression can spell.
        let names = self.variables.iter().map(|(name, _)| name).filter(|it| !it.starts_with(['@', '#']));
        let step = match nearest(name, names) {
            Some(known) => format!("write {} if you meant that", clipped(known)),
            None => format!(
                "put a string in quotes, and write an attribute as device.attributes['DOMAIN'].{}",
                clipped(name)
            ),
        };
        Invalid(format!("uses {}, which is no variable; {step}", clipped(name)))
    }

    fn check_call(&mut self, call: &mut CallExpr) -> Result<Type, Invalid> {
        if let Some(namespace) = call.target.as_deref().and_then(dotted_name) {
            let name = format!("{}.{}", namespace.trim_start_matches('.'), call.func_name);
            if ENVIRONMENT.function(&name).is_some() {
                call.func_name = name;
                call.target = None;
            } else if NAMESPACES.contains(&namespace.as_str()) && self.variable(&namespace).is_none() {
                return Err(unknown_function(&name));
            }
        }
        call.func_name = call.func_name.trim_start_matches('.').to_owned();
        let outside = self.may_mix_types;
        self.may_mix_types |= call.func_name == "format";
        let mut arguments = Vec::new();
        for argument in call.target.as_deref_mut().into_iter().chain(&mut call.args) {
            arguments.push(self.check(argument)?);
        }
        self.may_mix_types = outside;
        call_type(call, &arguments)
    }

    fn check_loop(&mut self, it: &mut ComprehensionExpr) -> Result<Type, Invalid> {
        let range = self.check(&mut it.iter_range)?;
        if !range.may_be("list") && !range.is("map") {
            return Err(Invalid(format!(
                "loops over a value of the type {}; give it a list or a map",
                range.name
            )));
        }
        let start = self.check(&mut it.accu_init)?;
        let outer = self.variables.len();
        self.variables.push((it.accu_var.clone(), start));
        let first = match (range.is("list"), &it.iter_var2) {
            (true, None) => range.inner(),
            (true, Some(_)) => Type::named("int"),
            (false, _) => Type::unknown(),
        };
        self.variables.push((it.iter_var.clone(), first));
        self.variables.extend(it.iter_var2.clone().map(|name| (name, range.inner())));
        self.check(&mut it.loop_cond)?;
        self.check(&mut it.loop_step)?;
        self.variables.truncate(outer + 1);
        let result = self.check(&mut it.result)?;
        self.variables.truncate(outer);
        Ok(result)
    }

    fn check_list(&mut self, list: &mut ListExpr) -> Result<Type, Invalid> {
        let mut elements = Vec::new();
        for (index, element) in list.elements.iter_mut().enumerate() {
            let element = self.check(element)?;
            elements.push(if list.optional_indices.contains(&index) { element.inner() } else { element });
        }
        Ok(self.one_type(&elements)?.in_list())
    }

    fn check_map(&mut self, map: &mut MapExpr) -> Result<Type, Invalid> {
        let mut keys = Vec::new();
        let mut values = Vec::new();
        for entry in &mut map.entries {
            if let EntryExpr::MapEntry(entry) = &mut entry.expr {
                keys.push(self.check(&mut entry.key)?);
                let value = self.check(&mut entry.value)?;
                values.push(if entry.optional { value.inner() } else { value });
            }
        }
        self.one_type(&keys)?;
        Ok(self.one_type(&values)?.in_map())
    }

    fn one_type(&self, types: &[Type]) -> Result<Type, Invalid> {
        let Some((first, rest)) = types.split_first() else { return Ok(Type::unknown()) };
        rest.iter().try_fold(first.clone(), |all, next| {
            all.common(next).or_else(|| self.may_mix_types.then(Type::unknown)).ok_or_else(|| {
                Invalid(format!(
                    "mixes {} and {} in one list or map; give them one type",
                    all.name, next.name
                ))
            })
        })
    }
}

fn field_type(owner: &Type, field: &str) -> Result<Type, Invalid> {
    if owner.is("optional_type") {
        return field_type(&owner.inner(), field).map(Type::in_optional);
    }
    if owner.may_be("map") {
        return Ok(owner.inner());
    }
    if !owner.is(device::TYPE_NAME) {
        return Err(Invalid(format!(
            "reads {} of a {}, which has no fields; correct it",
            clipped(field),
            owner.name
        )));
    }
    match field {
        "driver" => Ok(Type::named("string")),
        "attributes" => Ok(Type::unknown().in_map().in_map()),
        "capacity" => Ok(Type::named("kubernetes.Quantity").in_map().in_map()),
        "allowMultipleAllocations" => Ok(Type::named("bool")),
        _ => Err(Invalid(format!(
            "reads device.{}, which does not exist; use one of {}",
            clipped(field),
            device::FIELDS.join(", ")
        ))),
    }
}

fn call_type(call: &CallExpr, arguments: &[Type]) -> Result<Type, Invalid> {
    let name = call.func_name.as_str();
    if let (operators::OPT_SELECT, [owner, _], [_, field]) = (name, arguments, call.args.as_slice()) {
        let owner = if owner.is("optional_type") { owner.inner() } else { owner.clone() };
        return field_type(&owner, string_literal(field).unwrap_or_default()).map(Type::in_optional);
    }
    let is_operator = name.contains(|c: char| !c.is_alphanumeric() && !"_.@".contains(c))
        || [operators::IN, operators::NOT_STRICTLY_FALSE].contains(&name);
    if is_operator {
        return types::of_operator(name, arguments).ok_or_else(|| wrong_arguments(name, arguments));
    }
    let function = ENVIRONMENT.function(name).ok_or_else(|| unknown_function(name))?;
    let fitting: Vec<_> = function.overloads().filter(|it| types::may_take(name, it, arguments)).collect();
    if fitting.is_empty() {
        return Err(wrong_arguments(name, arguments));
    }
    if !fitting.iter().any(|overload| overload.is_member_function() == call.target.is_some()) {
        let form =
            if call.target.is_some() { format!("{name}(VALUE)") } else { format!("VALUE.{name}(...)") };
        return Err(Invalid(format!("calls {name} in the wrong form; write {form}")));
    }
    if CONVERSIONS.contains(&name) && call.args.iter().all(|it| matches!(it.expr, Expr::Literal(_))) {
        let conversion = IdedExpr { id: 0, expr: Expr::Call(call.clone()) };
        if let Err(error) = cel::Value::resolve_val(&conversion, &Context::with_env(ENVIRONMENT.clone())) {
            return Err(Invalid(format!("does not compile: {}; correct it", cause(&error))));
        }
    }
    Ok(types::of_function(name, arguments))
}

fn unknown_function(name: &str) -> Invalid {
    Invalid(format!(
        "calls {}, which is no function; docs/reference/selectors.md lists those that exist",
        clipped(name)
    ))
}

fn wrong_arguments(name: &str, arguments: &[Type]) -> Invalid {
    let has_methods = arguments.iter().any(|it| it.is("kubernetes.Quantity") || it.is("kubernetes.Semver"));
    let step = if has_methods && name.contains(['<', '>']) {
        "use compareTo, isGreaterThan or isLessThan"
    } else {
        "correct the types"
    };
    let types: Vec<_> = arguments.iter().map(|it| &*it.name).collect();
    let name = name.replace(['_', '@'], "");
    Invalid(format!("applies {name} to ({}), which it does not take; {step}", clipped(&types.join(", "))))
}
