//! Compiles and evaluates a filter with jaq, so that it means what it would to jq.
//!
//! jaq refuses to assign below a missing key, as in `.metadata.labels.a = "b"`, which patches do all the time.
//! And its quotients are never integers. So those operators are turned into calls of definitions in `dialect.jq`.

use std::mem::take;

use jaq_core::data::JustLut;
use jaq_core::load::lex::{StrPart, Token};
use jaq_core::load::parse::{BinaryOp, Def, Pattern, Term};
use jaq_core::load::{self, Arena, File, Lexer, Loader, Parser};
use jaq_core::ops::Math;
use jaq_core::path::Part;
use jaq_core::{Compiler, Ctx, Vars};
use jaq_json::Val;

use crate::text::clipped;

/// The server stores no larger object.
const MAX_RESULT_BYTES: usize = 4 << 20;
const OPERAND: &str = "$__operand";

pub type Compiled = jaq_core::Filter<JustLut<Val>>;

pub fn compile(filter: &str) -> Result<Compiled, String> {
    let mut body = parse(filter)?;
    rewrite(&mut body);
    let ours = load::parse(include_str!("dialect.jq"), |parser| parser.defs()).ok_or("internal error")?;
    let definitions = jaq_core::defs().chain(jaq_std::defs()).chain(jaq_json::defs()).chain(ours);
    let mut definitions: Vec<Def<&str>> = definitions.collect::<Vec<Def>>();
    definitions.push(Def { name: "_filter", args: vec!["$ENV"], body });
    let arena = Arena::default();
    let modules = Loader::new(definitions).load(&arena, File { code: "_filter(env)", path: () });
    let functions = jaq_core::funs().chain(jaq_std::funs()).chain(jaq_json::funs());
    Compiler::default().with_funs(functions).compile(modules.map_err(|_| "internal error")?).map_err(
        |errors| {
            let first = errors.into_iter().flat_map(|(_, errors)| errors).next();
            first.map(|(name, what)| format!("there is no {} {name}", what.as_str())).unwrap_or_default()
        },
    )
}

fn parse(filter: &str) -> Result<Term<&str>, String> {
    let expected = |what: &str, rest: &str| match rest {
        "" => format!("expected {what} at its end"),
        rest => format!("expected {what} at {rest:.40?}"),
    };
    let tokens = Lexer::new(filter).lex().map_err(|errors| {
        errors.first().map(|(what, rest)| expected(what.as_str(), rest)).unwrap_or_default()
    })?;
    Parser::new(&tokens).parse(|parser| parser.term()).map_err(|errors| {
        let first = errors.first();
        first.map(|(what, at)| expected(what.as_str(), Token::opt_as_str(*at, filter))).unwrap_or_default()
    })
}

fn rewrite(term: &mut Term<&str>) {
    children(term).into_iter().for_each(rewrite);
    let Term::BinOp(places, operator, value) = term else { return };
    let combine = match operator {
        BinaryOp::Assign => return *term = Term::Call("_assign", vec![take(places), take(value)]),
        BinaryOp::Update => return *term = Term::Call("_modify", vec![take(places), take(value)]),
        BinaryOp::UpdateMath(operation) => BinaryOp::Math(*operation),
        BinaryOp::UpdateAlt => BinaryOp::Alt,
        BinaryOp::Math(Math::Div) => {
            let whole = Term::Call("_whole", Vec::new());
            return *term = Term::BinOp(take(term).into(), BinaryOp::Pipe(None), whole.into());
        }
        _ => return,
    };
    let mut change = Term::BinOp(Term::Id.into(), combine, Term::Var(OPERAND).into());
    rewrite(&mut change);
    let update = Term::Call("_modify", vec![take(places), change]);
    *term = Term::BinOp(take(value), BinaryOp::Pipe(Some(Pattern::Var(OPERAND))), update.into());
}

fn children<'a, 's>(term: &'a mut Term<&'s str>) -> Vec<&'a mut Term<&'s str>> {
    match term {
        Term::Id | Term::Recurse | Term::Num(_) | Term::Break(_) | Term::Var(_) => Vec::new(),
        Term::Neg(inner) | Term::Label(_, inner) => vec![inner],
        Term::Arr(inner) => inner.as_deref_mut().into_iter().collect(),
        Term::BinOp(left, _, right) => vec![left, right],
        Term::Call(_, arguments) => arguments.iter_mut().collect(),
        Term::Fold(_, source, _, steps) => steps.iter_mut().chain([&mut **source]).collect(),
        Term::TryCatch(body, handler) => handler.as_deref_mut().into_iter().chain([&mut **body]).collect(),
        Term::Def(all, rest) => all.iter_mut().map(|it| &mut it.body).chain([&mut **rest]).collect(),
        Term::Obj(pairs) => pairs.iter_mut().flat_map(|(key, value)| value.iter_mut().chain([key])).collect(),
        Term::IfThenElse(arms, otherwise) => {
            arms.iter_mut().flat_map(|(test, then)| [test, then]).chain(otherwise.as_deref_mut()).collect()
        }
        Term::Str(_, parts) => parts
            .iter_mut()
            .filter_map(|it| if let StrPart::Term(term) = it { Some(term) } else { None })
            .collect(),
        Term::Path(base, path) => {
            let indices = path.0.iter_mut().flat_map(|(part, _)| match part {
                Part::Index(index) => [Some(index), None],
                Part::Range(from, to) => [from.as_mut(), to.as_mut()],
            });
            indices.flatten().chain([&mut **base]).collect()
        }
    }
}

/// Returns the outputs, as JSON texts.
pub fn evaluate(filter: &Compiled, input: &str) -> Result<Vec<String>, String> {
    let input =
        jaq_json::read::parse_single(input.as_bytes()).map_err(|cause| format!("got no JSON: {cause}"))?;
    let (mut outputs, mut bytes) = (Vec::new(), 0);
    for output in filter.id.run((Ctx::<JustLut<Val>>::new(&filter.lut, Vars::new([])), input)) {
        let output = match output.map_err(|exception| exception.get_err()) {
            Ok(output) => output.to_string(),
            Err(Ok(error)) => return Err(format!("failed: {}; correct it", clipped(&error.to_string()))),
            Err(Err(halt)) => match halt.get_halt() {
                Ok(0) => break,
                _ => return Err("halted with an error; correct it".to_owned()),
            },
        };
        bytes += output.len();
        if bytes > MAX_RESULT_BYTES {
            return Err("gave more than 4 MiB; make it select less".to_owned());
        }
        outputs.push(output);
    }
    Ok(outputs)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The results are those of jq.
    #[test]
    fn filters_mean_what_they_do_to_jq() {
        for (filter, results) in [
            (r#".m.labels.x = "y" | .m"#, r#"{"a":1,"labels":{"x":"y"}}"#),
            (".s.t = (.s, 2) | .s", r#"{"t":null} {"t":2}"#),
            (".s.t += [.m.a] | .s.u //= 2 | .s.t[0] *= 3 | .s", r#"{"t":[3],"u":2}"#),
            (".s[2].t |= 1 | .s", r#"[null,null,{"t":1}]"#),
            (".l[] |= select(. == 3) | .l", "[3]"),
            (".l[1:] = [9] | .l[-1] += 1 | .l", "[1,10]"),
            ("del(.s.t, .l[0, 2, 7], .m.b.c) | [.[]]", r#"[{"a":1},[2]]"#),
            (r#"setpath(["s", 0]; 1) | .s"#, "[1]"),
            (
                r#"def f: .x.y = 1; [if true then {k: (try f)} end] | "\(.[0].k | .x.z.w = 2 | .x.z.w)""#,
                r#""2""#,
            ),
            (r#"(.s | ltrimstr("a")), ([.s, 1] | join("-")), (.l | INDEX(.)["2"])"#, r#"null "-1" 2"#),
            (".l[3 / 3], 3 / 2, (.m.a /= 1 | .m)", r#"2 1.5 {"a":1}"#),
            (r#"[{name: "a", value: false}, {Key: "b", Value: 1}] | from_entries"#, r#"{"a":false,"b":1}"#),
            (
                r#"(.s | reverse), ("aGk" | @base64d), ([1, null, "a\"\tb"] | @csv, @tsv)"#,
                r#"[] "hi" "1,,\"a\"\"\tb\"" "1\t\ta\"\\tb""#,
            ),
            ("[leaf_paths] | length # a comment", "4"),
        ] {
            let outputs = evaluate(&compile(filter).unwrap(), r#"{"m": {"a": 1}, "l": [1, 2, 3]}"#);
            assert_eq!(outputs.map(|it| it.join(" ")).as_deref(), Ok(results), "{filter}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(60))]

        #[test]
        fn assignments_agree_with_jq(
            filter in r#"(\.(m|s|l\[[0-4]\]|l\[-1\]|m\.a|s\.t|m\.b\.c|s\.t\[1\]|l\[\]) (=|\+=|//=|\|=) (1|\.m\.a|\[2\]|null|4/2)|del\(\.(s\.t|m\.a|l\[1\])\))( \| \.(s\.u|m\.a) (=|\+=) 3)?"#,
        ) {
            const INPUT: &str = r#"{"m": {"a": 1}, "l": [1, 2, 3]}"#;
            let value = |json: &str| serde_json::from_str::<serde_json::Value>(json).unwrap();
            let jq = std::process::Command::new("jq").args(["-n", &format!("{INPUT} | {filter}")]).output().unwrap();
            let theirs = jq.status.success().then(|| value(&String::from_utf8_lossy(&jq.stdout)));
            prop_assert_eq!(evaluate(&compile(&filter).unwrap(), INPUT).ok().map(|it| value(&it[0])), theirs);
        }
    }
}
