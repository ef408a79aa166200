import java.io.BufferedReader;
import java.io.FileOutputStream;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.io.StringReader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import javax.xml.XMLConstants;
import javax.xml.transform.Source;
import javax.xml.transform.stream.StreamSource;
import javax.xml.validation.SchemaFactory;
import javax.xml.validation.Validator;
import loci.common.DebugTools;
import loci.formats.ClassList;
import loci.formats.IFormatReader;
import loci.formats.ImageReader;
import loci.formats.MetadataTools;
import loci.formats.in.MRCReader;
import loci.formats.in.NRRDReader;
import loci.formats.in.NiftiReader;
import loci.formats.in.OMETiffReader;
import loci.formats.in.TiffDelegateReader;
import loci.formats.ome.OMEXMLMetadata;
import loci.formats.tiff.TiffParser;

/** Runs Bio-Formats for the tests: a tab-separated command in, a line of answer out. */
public class BioFormatsDriver {
    private final ImageReader reader = new ImageReader(readers());
    private final Path answer;
    private Validator validator;

    BioFormatsDriver(Path answer) {
        this.answer = answer;
    }

    /** Loading every reader would take seconds. */
    private static ClassList<IFormatReader> readers() {
        ClassList<IFormatReader> list = new ClassList<>(IFormatReader.class);
        list.addClass(MRCReader.class);
        list.addClass(NRRDReader.class);
        list.addClass(NiftiReader.class);
        list.addClass(OMETiffReader.class);
        list.addClass(TiffDelegateReader.class);
        return list;
    }

    public static void main(String[] arguments) throws Exception {
        PrintStream replies = System.out;
        System.setOut(System.err);
        DebugTools.setRootLevel("OFF");
        BioFormatsDriver driver = new BioFormatsDriver(Path.of(arguments[0]));
        BufferedReader commands =
            new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = commands.readLine()) != null; ) {
            try {
                replies.println("ok " + driver.run(line.split("\t")));
            } catch (Exception failure) {
                replies.println(failure.toString().replace('\n', ' '));
            }
        }
    }

    private String run(String[] words) throws Exception {
        switch (words[0]) {
            case "open":
                reader.close();
                OMEXMLMetadata metadata = (OMEXMLMetadata) MetadataTools.createOMEXMLMetadata();
                reader.setMetadataStore(metadata);
                reader.setFlattenedResolutions(false);
                reader.setId(words[1]);
                Files.writeString(answer, metadata.dumpXML());
                return "" + reader.getResolutionCount();
            case "level":
                reader.setResolution(Integer.parseInt(words[1]));
                try (FileOutputStream file = new FileOutputStream(answer.toFile())) {
                    for (int t = 0; t < reader.getSizeT(); t++)
                        for (int z = 0; z < reader.getSizeZ(); z++)
                            for (int c = 0; c < reader.getEffectiveSizeC(); c++)
                                file.write(reader.openBytes(reader.getIndex(z, c, t)));
                }
                return reader.getSizeY() + " " + reader.getSizeX();
            case "window":
                int y = Integer.parseInt(words[1]), x = Integer.parseInt(words[2]);
                int edge = Integer.parseInt(words[3]);
                Files.write(answer, reader.openBytes(0, x, y, edge, edge));
                return "";
            case "validate":
                TiffParser parser = new TiffParser(words[1]);
                validator().validate(new StreamSource(new StringReader(parser.getComment())));
                parser.getStream().close();
                return "";
            default:
                throw new IllegalArgumentException(words[0]);
        }
    }

    /** Against the schema in the jar. Its one import is given here, so nothing is fetched. */
    private Validator validator() throws Exception {
        if (validator == null) {
            SchemaFactory factory = SchemaFactory.newInstance(XMLConstants.W3C_XML_SCHEMA_NS_URI);
            factory.setResourceResolver((type, namespace, id, location, base) -> {
                var input = new org.apache.xerces.dom.DOMInputImpl();
                input.setStringData("<schema xmlns='" + XMLConstants.W3C_XML_SCHEMA_NS_URI
                    + "' targetNamespace='" + XMLConstants.XML_NS_URI
                    + "'><attribute name='lang'/></schema>");
                return input;
            });
            Source schema = new StreamSource(
                ClassLoader.getSystemResourceAsStream("released-schema/2016-06/ome.xsd"));
            validator = factory.newSchema(schema).newValidator();
        }
        return validator;
    }
}
