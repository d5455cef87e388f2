//! Generates messages from `protos/`, one typed constant for each gRPC method, the schema for `--trace`, and the
//! built-in API server's table of Kubernetes objects.

use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use heck::ToShoutySnakeCase;
use protobuf::descriptor::field_descriptor_proto::{Label, Type};
use protobuf::descriptor::{DescriptorProto, FieldDescriptorProto, FileDescriptorProto};
use protobuf::{Message, UnknownValueRef};
use protobuf_codegen::{Codegen, Customize};

/// The numbers of the field options in `protos/kubernetes/meta.proto`.
const ALWAYS: u32 = 50001;
const INLINE: u32 = 50002;
const MERGE_KEY: u32 = 50003;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=protos");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?).join("protos");
    fs::create_dir_all(&out_dir)?;
    let protos = glob::glob("protos/*.proto")?.collect::<Result<Vec<_>, _>>()?;

    // The pure parser spares users from installing protoc.
    Codegen::new()
        .pure()
        .include("protos")
        .inputs(&protos)
        .out_dir(&out_dir)
        .customize(Customize::default().lite_runtime(true))
        .run()?;

    let mut parser = protobuf_parse::Parser::new();
    let mut schema = parser.pure().include("protos").inputs(&protos).file_descriptor_set()?;
    for file in &schema.file {
        let module = out_dir.join(Path::new(file.name()).with_extension("rs"));
        fs::write(&module, fs::read_to_string(&module)? + &method_constants(file)?)?;
    }
    // Its messages hold whole manifests, Secrets among them.
    schema.file.retain(|file| file.name() != "control.proto");
    fs::write(out_dir.with_file_name("traced.pb"), schema.write_to_bytes()?)?;
    fs::write(out_dir.with_file_name("kubernetes.rs"), kubernetes_table()?)?;
    println!("cargo::rustc-env=PROTOS_DIR={}", path_from_rpc_module(&out_dir)?.display());
    Ok(())
}

/// The program holds the names of its source files, for panics. An absolute name would make it differ from one
/// checkout to the next, so a directory within the checkout is named relative to `src/rpc`, which includes it.
fn path_from_rpc_module(dir: &Path) -> Result<PathBuf, Box<dyn Error>> {
    Ok(match dir.strip_prefix(env::var("CARGO_MANIFEST_DIR")?) {
        Ok(within_checkout) => Path::new("../..").join(within_checkout),
        Err(_) => dir.to_owned(),
    })
}

/// grpcio's own stubs would decode on its completion thread, where one large message delays every plugin.
fn method_constants(file: &FileDescriptorProto) -> Result<String, Box<dyn Error>> {
    let package = file.package();
    let local = |qualified: &str| qualified.replacen(&format!(".{package}."), "", 1);
    let mut code = String::new();
    for service in &file.service {
        for method in &service.method {
            writeln!(
                code,
                "pub const {}: crate::rpc::Method<{}, {}> = crate::rpc::Method::at(\"/{package}.{}/{}\");",
                method.name().to_shouty_snake_case(),
                local(method.input_type()),
                local(method.output_type()),
                service.name(),
                method.name(),
            )?;
        }
    }
    Ok(code)
}

/// Writes a static for each message of `protos/kubernetes/`. Descriptors would take memory and time at each start.
fn kubernetes_table() -> Result<String, Box<dyn Error>> {
    let protos = glob::glob("protos/kubernetes/*.proto")?.collect::<Result<Vec<_>, _>>()?;
    let mut parser = protobuf_parse::Parser::new();
    let schema = parser.pure().include("protos/kubernetes").inputs(&protos).file_descriptor_set()?;
    let mut code = String::new();
    for message in schema.file.iter().flat_map(|file| &file.message_type) {
        let fields: String = message.field.iter().map(|field| table_field(message, field)).collect();
        let name = message.name().to_shouty_snake_case();
        writeln!(code, "pub static {name}: Message = Message {{ fields: &[{fields}] }};")?;
    }
    Ok(code)
}

fn table_field(message: &DescriptorProto, field: &FieldDescriptorProto) -> String {
    let option = |number| field.options.unknown_fields().get(number);
    // The parser declares the entries of a map as a nested message, of a key and a value.
    let entry = message.nested_type.iter().find(|entry| entry.name() == type_name(field));
    let form = match option(MERGE_KEY) {
        Some(UnknownValueRef::LengthDelimited(key)) => {
            format!("MergedList({:?})", String::from_utf8_lossy(key))
        }
        _ if entry.is_some() => "Map".to_owned(),
        _ if field.label() == Label::LABEL_REPEATED => "List".to_owned(),
        _ if option(INLINE).is_some() => "Inline".to_owned(),
        _ if field.proto3_optional() => "Optional".to_owned(),
        _ => "Single".to_owned(),
    };
    let value = entry.map_or(field, |entry| &entry.field[1]);
    let value_type = match (value.type_(), type_name(value)) {
        (Type::TYPE_STRING, _) => "Text".to_owned(),
        (Type::TYPE_BYTES, _) => "Bytes".to_owned(),
        (Type::TYPE_BOOL, _) => "Bool".to_owned(),
        (Type::TYPE_INT32, _) => "Int32".to_owned(),
        (Type::TYPE_INT64, _) => "Int64".to_owned(),
        (_, name @ ("Time" | "MicroTime" | "Quantity" | "AnyJson")) => name.to_owned(),
        (_, name) => format!("Message(&{})", name.to_shouty_snake_case()),
    };
    format!(
        "Field {{ name: {:?}, number: {}, form: Form::{form}, value_type: Type::{value_type}, is_always_set: {} }},",
        field.name(),
        field.number(),
        option(ALWAYS).is_some(),
    )
}

fn type_name(field: &FieldDescriptorProto) -> &str {
    field.type_name().rsplit('.').next().unwrap_or_default()
}
