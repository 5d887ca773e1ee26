use donjon_sgx_beam_launch::RefusalCounts;

#[test]
fn repeats_are_counted() {
    let mut refusals = RefusalCounts::new();
    let lines: Vec<_> = (0..999).filter_map(|_| refusals.count("no")).collect();
    assert_eq!(lines, ["no", "no (10 times)", "no (100 times)"]);
    assert_eq!(refusals.count("other").unwrap(), "other");
}

#[test]
fn a_port_scan_does_not_fill_the_log() {
    let mut refusals = RefusalCounts::new();
    let lines: Vec<_> = (0..65536).filter_map(|port| refusals.count(&port.to_string())).collect();
    assert_eq!(lines.len(), 256 + 5);
    assert!(lines[260].ends_with("to list (10000 times)"));
}
