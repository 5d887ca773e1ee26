//! The table of certificates that a host appends to an SEV-SNP report.

pub const VCEK: u128 = 0x63da758d_e664_4564_adc5_f4b93be8accd;
pub const VLEK: u128 = 0xa8074bc2_a25a_483e_aae6_39c045a0b8a1;
pub const ASK: u128 = 0x4ab7b379_bbac_4fe4_a02f_05aef327c782;
pub const ARK: u128 = 0xc0b406a4_a803_4952_9743_3fb6014cd0ae;
pub const CRL: u128 = 0x92f81bc3_5811_4d3d_97ff_d19f88dc67ea;

pub fn of(entries: &[(u128, &Vec<u8>)]) -> Vec<u8> {
    let (mut index, mut contents) = (Vec::new(), Vec::<u8>::new());
    for (guid, der) in entries {
        let offset = 24 * (entries.len() + 1) + contents.len();
        index.extend(guid.to_be_bytes());
        index.extend([offset, der.len()].into_iter().flat_map(|it| (it as u32).to_le_bytes()));
        contents.extend(*der);
    }
    [index, vec![0; 24], contents].concat()
}
