//! `--claim-template`.

use super::*;

const TEMPLATES: &str = "/apis/resource.k8s.io/v1/namespaces/ml/resourceclaimtemplates";

fn template(name: &str, spec: Value) -> Value {
    let metadata = json!({ "labels": { "team": "ml" }, "annotations": { "note": "kept" } });
    json!({ "metadata": { "name": name }, "spec": { "metadata": metadata, "spec": spec } })
}

#[test]
fn a_template_makes_a_claim_that_lives_as_long_as_the_grant() {
    let machine = Machine::start(&[]);
    machine.api.create("/api/v1/namespaces", &json!({ "metadata": { "name": "ml" } }));
    let host = &machine.host;
    let twice = ["--claim-template=ml/pair"; 2];
    host.cli(&["acquire", "job", twice[0]])
        .fails(1, &["no resourceclaimtemplate ml/pair", "nodeplug apply -f"]);
    let mut client = machine.wait_for("job", &twice);
    assert_mentions(host.text(&["get", "grants"]), &["claim-template ml/pair"]);
    machine.api.create(TEMPLATES, &template("pair", claim_spec(json!({ "count": 2 }))));
    assert_eq!(client.exit_code(), Some(0));

    assert_eq!(machine.acquire("job", &twice), ["g0", "g1", "g2", "g3"]);
    assert_eq!(host.get("grants")[0]["resourceClaims"][1]["template"], "ml/pair");
    let claims = machine.claims();
    let metadata = &claims[1]["metadata"];
    assert_eq!(
        [&metadata["namespace"], &metadata["labels"]["team"], &metadata["annotations"]["note"]],
        ["ml", "ml", "kept"]
    );
    host.cli(&["acquire", "more", twice[0]])
        .fails(1, &["the claim from the template ml/pair, request r: it needs 2"]);

    // A claim that a user deletes stays until its grant is released.
    machine.api.delete(&format!(
        "{}/{}",
        CLAIMS.replace("default", "ml"),
        metadata["name"].as_str().unwrap()
    ));
    assert_eq!(machine.claims().len(), 2);
    host.text(&["release", "job"]);
    machine.holds_nothing();
}
