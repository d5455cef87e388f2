//! Generates messages from `protos/`, one typed constant for each gRPC method, and the schema for `--trace`.

use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use heck::ToShoutySnakeCase;
use protobuf::Message;
use protobuf::descriptor::FileDescriptorProto;
use protobuf_codegen::{Codegen, Customize};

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
