#!/bin/sh
# Run it from the root of the repository. It starts afresh in build/ssd.
set -e
data=build/ssd
rm -rf $data
python examples/ssd/draw_shapes.py $data
caffec create_label_map --include_background $data/classes.txt $data/labelmap.prototxt
caffec get_image_size $data $data/test.txt $data/test_name_size.txt
for part in train test; do
    caffec convert_annoset --anno_type=detection --label_map_file=$data/labelmap.prototxt --encoded \
        $data $data/$part.txt $data/${part}_lmdb
done
python examples/ssd/write_nets.py $data
caffe train --solver examples/ssd/solver.prototxt
