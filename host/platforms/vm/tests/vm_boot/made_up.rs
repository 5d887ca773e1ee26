//! Small files in the formats of firmware and of EFI programs. None of them could run.

const PAGE: usize = 4096;

pub struct FirmwarePlan {
    /// The offset and the size in the file, the address, the size in memory, and the attributes.
    pub tdx: Vec<[u32; 5]>,
    /// The address, the size and the kind.
    pub snp: Vec<[u32; 3]>,
    pub hash_table_address: u32,
}

impl Default for FirmwarePlan {
    fn default() -> Self {
        Self {
            tdx: vec![
                [0x1000, 0x2000, 0xffff_e000, 0x2000, 1],
                [0, 0x1000, 0xffff_d000, 0x1000, 0],
                [0, 0, 0x80_0000, 0x3000, 0],
                [0, 0, 0x100_0000, 0x4000_0000, 2],
            ],
            snp: vec![
                [0x80_0000, 0x3000, 1],
                [0x80_d000, 0x1000, 2],
                [0x80_e000, 0x1000, 3],
                [0x80_f000, 0x1000, 4],
                [0x81_0000, 0x1000, 16],
            ],
            hash_table_address: 0x81_0c00,
        }
    }
}

impl FirmwarePlan {
    pub fn build(&self) -> Vec<u8> {
        let mut file = Vec::from_iter((0..3 * PAGE).map(|it| (it % 251) as u8));
        let tdx = self.tdx.iter().map(|&[offset, length, address, size, attributes]| {
            vec![offset, length, address, 0, size, 0, 0, attributes]
        });
        put(&mut file, 3 * PAGE - 0x800, &descriptor(*b"TDVF", tdx.collect()));
        put(&mut file, 3 * PAGE - 0x810, &guid("e9eaf9f3-168e-44d5-a8eb-7f4d8738f6ae"));
        let snp = self.snp.iter().map(|it| it.to_vec());
        put(&mut file, 3 * PAGE - 0x400, &descriptor(*b"ASEV", snp.collect()));
        let entries = [
            entry("e47a6535-984a-4798-865e-4685a7bf8ec2", &numbers(&[0x800])),
            entry("dc886566-984a-4798-a75e-5585a7bf67cc", &numbers(&[0x400])),
            entry(
                "7255371f-3a3b-4b04-927b-1da6efa8d454",
                &numbers(&[self.hash_table_address, 0x400]),
            ),
            entry("00f771de-1a7e-4fcb-890e-68c77e2fb44e", &numbers(&[0x80_b004])),
        ];
        let table = entry("96b582de-1fb2-45f7-baea-a366c55a082d", &entries.concat());
        put(&mut file, 3 * PAGE - 32 - table.len(), &table);
        file
    }
}

fn descriptor(mark: [u8; 4], sections: Vec<Vec<u32>>) -> Vec<u8> {
    let body = numbers(&sections.concat());
    let header = [u32::from_le_bytes(mark), 16 + body.len() as u32, 1, sections.len() as u32];
    [numbers(&header), body].concat()
}

fn entry(name: &str, contents: &[u8]) -> Vec<u8> {
    [contents, &(contents.len() as u16 + 18).to_le_bytes(), &guid(name)].concat()
}

fn guid(text: &str) -> Vec<u8> {
    let mut bytes = hex::decode(text.replace('-', "")).unwrap();
    [0..4, 4..6, 6..8].into_iter().for_each(|field| bytes[field].reverse());
    bytes
}

/// An EFI program whose one section says that it is this version of systemd's stub.
pub fn stub(version: &str) -> Vec<u8> {
    program(".sdmagic", &format!("#### LoaderInfo: systemd-stub {version} ####"))
}

pub fn kernel() -> Vec<u8> {
    let mut file = program(".text", "code");
    put(&mut file, 0x202, b"HdrS");
    put(&mut file, 0x500, &guid("96751a3d-72f4-41a6-a794-ed5d0e67ae6b"));
    file
}

fn program(section: &str, contents: &str) -> Vec<u8> {
    const OPTIONAL: usize = 0x58;
    const SECTION: usize = OPTIONAL + 240;
    let mut file = vec![0; 0x600];
    put(&mut file, 0, b"MZ");
    put(&mut file, 0x3c, b"\x40\0\0\0PE\0\0\x64\x86\x01\0");
    put(&mut file, OPTIONAL - 4, &[240, 0, 0, 0, 0x0b, 0x02]);
    put(&mut file, OPTIONAL + 32, &numbers(&[0x200, 0x200]));
    put(&mut file, OPTIONAL + 56, &numbers(&[0x1200, 0x400, 0, 10]));
    put(&mut file, OPTIONAL + 108, &numbers(&[16]));
    put(&mut file, SECTION, section.as_bytes());
    put(&mut file, SECTION + 8, &numbers(&[contents.len() as u32, 0x1000, 0x200, 0x400]));
    put(&mut file, 0x400, contents.as_bytes());
    file
}

fn numbers(numbers: &[u32]) -> Vec<u8> {
    numbers.iter().flat_map(|it| it.to_le_bytes()).collect()
}

fn put(file: &mut [u8], offset: usize, bytes: &[u8]) {
    file[offset..][..bytes.len()].copy_from_slice(bytes);
}
