//! What differs in Podman 4.3, which Debian 12 has.

use super::*;

/// Makes `example.com/greedy:1`, whose manifest has the annotation.
const MAKE_GREEDY_IMAGE: &str = "
    engine save --format=oci-dir --output=layout example.com/worker:1
    old=layout/blobs/sha256/$(jq -r '.manifests[0].digest[7:]' layout/index.json)
    jq '.annotations[\"nodeplug.local/request\"] = \"device=example.com/gpu=1\"' $old >new
    digest=$(sha256sum <new | cut -c-64); cp new layout/blobs/sha256/$digest
    jq \".manifests[0] += {digest: \\\"sha256:$digest\\\", size: $(wc -c <new)}\" layout/index.json >index; mv index layout/index.json
    engine rmi --all; engine tag $(engine pull --quiet oci:layout) example.com/greedy:1";

#[test]
fn an_image_cannot_ask_and_a_split_annotation_is_not_half_met() {
    let machine = Machine::of(Guest::for_podman(), Engine::Podman);
    // The crun of Debian 12 may not raise its limits in the guest.
    machine.run("ln -s /usr/sbin/runc /etc/nodeplug/oci-runtime");
    let run = "engine run --rm --network=none --runtime=nodeplug";
    let whole =
        format!("{run} --annotation='\"{REQUEST},device=example.com/gpu=1\"' {IMAGE} sh -c 'echo /dev/gpu*'");
    assert_eq!(machine.run(&whole), "/dev/gpu0 /dev/gpu1");
    let split = machine.attempt(&whole.replace('"', ""));
    // Podman 5 no longer splits it.
    assert!(
        split.stderr.contains("splits at each comma") || split.stdout == "/dev/gpu0 /dev/gpu1\n",
        "{split:?}"
    );

    machine.run(MAKE_GREEDY_IMAGE);
    let greedy = machine.attempt(&format!("{run} example.com/greedy:1 sh -c 'echo /dev/gpu*'"));
    // From 4.5.1 on, Podman leaves the image's annotation out.
    assert!(
        greedy.stderr.contains("its image has this annotation") || greedy.stdout == "/dev/gpu*\n",
        "{greedy:?}"
    );
    machine.holds_nothing();
}
